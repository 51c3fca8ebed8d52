"""Turns a conversation into a model's tokens, and a reply into what later turns are told of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jinja2 import TemplateError

from bitfold.cli.chat.settings import Settings
from bitfold.errors import ArgumentError
from bitfold.text import cause_of

# How each family of models opens a thought, and closes it.
_THOUGHTS = {
    "<think>": "</think>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}
_PIECE_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Message:
    role: str
    text: str
    images: Sequence[Any] = ()


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    images: Sequence[Any] = ()
    image_inputs: dict[str, Any] = field(default_factory=dict)  # what the processor made of them, for `generate`


_PROBE = [Message("system", "Answer in Latin."), Message("user", "Hello.")]


class Template:
    def __init__(self, tokenizer: Any, processor: Any = None) -> None:
        """Only a vision model has a `processor`."""
        self.tokenizer, self.processor = tokenizer, processor
        self._source = getattr(processor, "chat_template", None) or tokenizer.chat_template
        # Some vision models' templates drop a message that is a plain string.
        self._wants_parts = False
        self._wants_parts = bool(self._source) and not self._keeps(_PROBE[1:])

    @property
    def can_switch_thinking(self) -> bool:
        return bool(self._source) and self._render(_PROBE[1:], True) != self._render(_PROBE[1:], False)

    def exceeds(self, messages: list[Message], settings: Settings, tokens: int) -> bool:
        """Whether the text is far longer than `tokens`. A tokenizer takes a hundred times its input in memory, and
        aborts the process if that runs out, so it is given pieces."""
        text, count = "".join([settings.system or "", *(message.text for message in messages)]), 0
        for end in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
            count += len(self._tokens(text[end - _PIECE_CHARACTERS : end], False))
            if count > 2 * tokens:  # a cut can add a token
                return True
        return False

    def encode(self, messages: list[Message], settings: Settings, asking: bool = True) -> Prompt:
        """With `asking`, the tokens end with the opening of the model's turn."""
        is_chat = bool(self._source)
        first, *rest = messages if is_chat else messages[-1:]  # a base model only continues text
        if settings.system and is_chat and self._keeps(_PROBE):
            first, rest = Message("system", settings.system), messages
        elif settings.system:
            first = replace(first, text=f"{settings.system}\n\n{first.text}")
        if images := [image for message in (first, *rest) for image in message.images]:
            inputs = self._process([first, *rest], settings.think, asking)
            return Prompt(inputs.pop("input_ids")[0].tolist(), images, inputs)
        text = self._render([first, *rest], settings.think, asking) if is_chat else first.text
        return Prompt(self._tokens(text, not is_chat))

    def without_thoughts(self, prompt: list[int], reply: list[int]) -> str:
        lead, text = self.tokenizer.decode(prompt[-8:]).rstrip(), self.tokenizer.decode(reply).lstrip()
        for opening, closing in _THOUGHTS.items():
            # Some templates open the thought for the model. One that was cut short is never closed.
            if text.startswith(opening) or lead.endswith(opening):
                answer = self._tokens(text.partition(closing)[2], False)
                return self.tokenizer.decode(answer, skip_special_tokens=True).strip()
        return self.tokenizer.decode(reply, skip_special_tokens=True)

    def _tokens(self, text: str, special: bool) -> list[int]:
        return self.tokenizer(valid(text), add_special_tokens=special, verbose=False)["input_ids"]

    def _keeps(self, messages: list[Message]) -> bool:
        """Whether the template takes the first of these messages. It may refuse it, or drop it."""
        try:
            return messages[0].text in self._render(messages, None)
        except ArgumentError:
            return False

    def _render(self, messages: list[Message], think: bool | None, asking: bool = True) -> str:
        turns = [{"role": each.role, "content": _parts(each) if self._wants_parts else each.text} for each in messages]
        try:
            return self.tokenizer.apply_chat_template(
                turns, chat_template=self._chosen, add_generation_prompt=asking, tokenize=False, **_switches(think)
            )
        except TemplateError as error:
            raise ArgumentError(f"The model's chat template refuses the conversation: {cause_of(error)}.") from error

    @property
    def _chosen(self) -> str | None:
        """The tokenizer chooses among several templates by itself."""
        return self._source if isinstance(self._source, str) else None

    def _process(self, messages: list[Message], think: bool | None, asking: bool) -> dict[str, Any]:
        try:
            if not self._source:
                (only,) = messages
                return dict(self.processor(text=valid(only.text), images=list(only.images), return_tensors="pt"))
            turns = [{"role": each.role, "content": _parts(each)} for each in messages]
            options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", **_switches(think)}
            return dict(
                self.processor.apply_chat_template(turns, self._chosen, add_generation_prompt=asking, **options)
            )
        except (TemplateError, ValueError) as error:
            raise ArgumentError(f"The model's processor refuses the conversation: {cause_of(error)}.") from error


def _parts(message: Message) -> list[dict[str, Any]]:
    images = [{"type": "image", "image": image} for image in message.images]
    return [*images, {"type": "text", "text": valid(message.text)}]


def _switches(think: bool | None) -> dict[str, bool]:
    return {} if think is None else {"enable_thinking": think, "thinking": think}


def valid(text: str) -> str:
    """Bytes that are not text in this locale arrive as surrogates, which tokenizers refuse."""
    return text.encode(errors="surrogateescape").decode(errors="replace")
