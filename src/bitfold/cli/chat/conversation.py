"""A conversation with a loaded model."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from bitfold.cli.chat.generator import Generator, shared_length
from bitfold.cli.chat.settings import Settings
from bitfold.cli.chat.template import Message, Prompt, Template, valid
from bitfold.cli.output import note
from bitfold.errors import ArgumentError

_LONGEST_PROMPT = 1 << 20  # tokens, for a model whose config sets no limit


@dataclass
class Reply:
    prompt: str
    text: str
    stop: str  # "end", "length", "context" or "interrupted"
    prompt_tokens: int
    cached_tokens: int  # those of the prompt that were not read again
    new_tokens: int
    seconds: float
    first_token_seconds: float
    tokens_per_second: float  # after the first token, which includes reading the prompt
    kv_cache_bytes: int | None


class _Streamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], None] | None) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._show = show
        self.tokens: list[int] = []
        self.times: list[float] = []
        self.interrupted = False

    def put(self, value: Any) -> None:
        if not self.next_tokens_are_prompt:
            self.tokens += value.flatten().tolist()
            self.times += [time.perf_counter()] * value.numel()
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self._show and text:
            self._show(text)

    def should_stop(self, ids: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return ids.new_full((len(ids),), self.interrupted, dtype=torch.bool)

    @contextmanager
    def stopping_at_ctrl_c(self) -> Iterator[None]:
        """Once the answer has begun, Ctrl-C ends it between two tokens, which leaves the KV cache usable."""

        def handle(*_: object) -> None:
            if self.interrupted or not self.tokens:
                raise KeyboardInterrupt
            self.interrupted = True

        before = signal.signal(signal.SIGINT, handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)


class Chat:
    def __init__(
        self, model: Any, template: Template, settings: Settings, generator: Generator, why_blind: str | None
    ) -> None:
        self.settings = settings
        self.why_blind = why_blind  # the reason, if the model cannot be given images
        self._model, self._template, self._generator = model, template, generator
        self._messages: list[Message] = []

    def clear(self) -> None:
        self._messages = []
        self._generator.forget()

    def thinking_caveat(self) -> str | None:
        if self.settings.think is None or self._template.can_switch_thinking:
            return None
        return "This model's chat template has no switch for thinking, so the model will do as it always does."

    def answer(
        self,
        text: str,
        images: Sequence[Any],
        show: Callable[[str], None] | None,
        interactive: bool = False,
        last: bool = False,
    ) -> Reply:
        """If it is the `last` message, no part of the cache is set aside for the next."""
        settings, template = self.settings, self._template
        messages = [*self._messages, Message("user", valid(text), images)]
        prompt, room = self._fit(messages)
        ids, lasting = prompt.ids, 0
        if not (last or prompt.images):
            lasting = shared_length(ids, template.encode(messages, settings, asking=False).ids)
        streamer = _Streamer(template.tokenizer, show)
        options = {"max_new_tokens": room, "streamer": streamer, **settings.sampling()}
        if interactive:
            options["stopping_criteria"] = transformers.StoppingCriteriaList([streamer.should_stop])
        if settings.seed is not None:
            torch.manual_seed(settings.seed)
        start = time.perf_counter()
        with streamer.stopping_at_ctrl_c() if interactive else nullcontext():
            self._generator.generate(prompt, lasting, **options)
        new, times = streamer.tokens, streamer.times
        self._messages = [*messages, Message("assistant", template.without_thoughts(ids, new))]
        timed = len(new) > 1 and times[-1] > times[0]
        return Reply(
            prompt=valid(text),
            text=template.tokenizer.decode(new, skip_special_tokens=True),
            stop="interrupted" if streamer.interrupted else self._stop(new, room),
            prompt_tokens=len(ids),
            cached_tokens=self._generator.reused,
            new_tokens=len(new),
            seconds=times[-1] - start,
            first_token_seconds=times[0] - start,
            tokens_per_second=(len(new) - 1) / (times[-1] - times[0]) if timed else len(new) / (times[-1] - start),
            kv_cache_bytes=self._generator.packed_bytes,
        )

    def _stop(self, new: list[int], room: int) -> str:
        ends = self._model.generation_config.eos_token_id
        if len(new) < room or new[-1] in (ends if isinstance(ends, list) else [ends]):
            return "end"
        return "length" if room == self.settings.max_new_tokens else "context"

    def _fit(self, messages: list[Message]) -> tuple[Prompt, int]:
        """The prompt, less the oldest turns if the context is short, and how many may follow them."""
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        longest, before = self.settings.max_new_tokens, len(messages)
        if self._template.exceeds(messages[-1:], self.settings, limit := context or _LONGEST_PROMPT):
            raise ArgumentError(f"The prompt has far more tokens than the context of {limit:,}. Shorten it.")
        while True:
            ids = (prompt := self._template.encode(messages, self.settings)).ids
            room = context - len(ids) if context else longest
            if len(messages) == 1 or room >= min(longest, (context or 0) // 4):
                break
            # What is left must be read again, so a quarter of the turns go at once.
            del messages[: 2 * max(1, len(messages) // 8)]
        if room < 1:
            raise ArgumentError(
                f"The prompt has {len(ids):,} tokens, and the model's context is {context:,}. Shorten it."
            )
        if not ids:
            raise ArgumentError("The prompt is empty to this model's tokenizer. Give some text.")
        if dropped := (before - len(messages)) // 2:
            turns = f"{dropped} turns are" if dropped > 1 else "turn is"
            note(f"The context is nearly full, so the oldest {turns} forgotten.")
        return prompt, min(room, longest)
