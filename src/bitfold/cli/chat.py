"""A conversation with a packed model, for `bitfold run`."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers

import bitfold
from bitfold.checkpoint import Checkpoint, CheckpointError
from bitfold.cli.output import err, note
from bitfold.errors import ArgumentError
from bitfold.integrations.transformers.reading import read_tokenizer
from bitfold.nn import summarize


@dataclass
class Reply:
    prompt: str
    text: str
    stop: str  # "end", "length" or "context"
    prompt_tokens: int
    new_tokens: int
    seconds: float
    first_token_seconds: float
    tokens_per_second: float  # after the first token, which includes reading the prompt
    kv_cache_bytes: int | None


class _Streamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], None] | None) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._show = show
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        if not self.next_tokens_are_prompt:
            self.times += [time.perf_counter()] * value.numel()
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self._show and text:
            self._show(text)


class Chat:
    def __init__(self, checkpoint: Checkpoint, max_new_tokens: int, temperature: float, packed_cache: bool) -> None:
        # The libraries' advice is for programmers.
        warnings.simplefilter("ignore", FutureWarning)
        transformers.logging.set_verbosity_error()
        if not err.is_terminal:
            transformers.logging.disable_progress_bar()
        if checkpoint.config is None:
            raise CheckpointError(f"{checkpoint.name} has no config.json, which says what model to build. Add one.")
        self._checkpoint = checkpoint
        self._tokenizer = read_tokenizer(checkpoint)
        self._max_new_tokens = max_new_tokens
        self._sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        self._packed_cache = packed_cache
        self._messages: list[dict[str, str]] = []
        self._model: Any = None

    def load(self, **options: Any) -> dict[str, Any]:
        """Loads the model, and tells what that came to."""
        start = time.perf_counter()
        name = self._checkpoint.name
        model, loading = bitfold.from_pretrained(self._checkpoint, output_loading_info=True, **options)
        self._model = model
        if not model.can_generate() or model.main_input_name != "input_ids":
            raise ArgumentError(f"{name} is a {type(model).__name__}, which does not answer text. Use a chat model.")
        if unused := sorted(loading["unexpected_keys"]):
            note(f"The model does not use {len(unused)} of the checkpoint's tensors, such as {unused[0]}.")
        summary = summarize(model)
        return {
            "model": name,
            "device": str(model.device),
            "layout": "+".join(sorted(summary.layouts)) or "unpacked",
            "exact": options["exact"],
            "bf16_bytes": summary.source_bytes,
            "packed_bytes": summary.held_bytes,
            "saved_bytes": summary.source_bytes - summary.held_bytes,
            "load_seconds": time.perf_counter() - start,
        }

    def clear(self) -> None:
        self._messages = []

    def _encode(self, messages: list[dict[str, str]]) -> Any:
        if not self._tokenizer.chat_template:  # a base model, which only continues text
            return self._tokenizer(messages[-1]["content"], return_tensors="pt", return_token_type_ids=False)
        return self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )

    def _fit(self, messages: list[dict[str, str]]) -> tuple[Any, int]:
        """The input, less its oldest turns if the context is short, and how many tokens may follow it."""
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        while True:
            inputs = self._encode(messages)
            length = inputs["input_ids"].shape[1]
            room = context - length if context else self._max_new_tokens
            if len(messages) == 1 or room >= min(self._max_new_tokens, (context or 0) // 4):
                break
            del messages[:2]
        if room < 1:
            raise ArgumentError(
                f"The prompt has {length:,} tokens, and the model's context is {context:,}. Shorten it."
            )
        return inputs, min(room, self._max_new_tokens)

    def answer(self, prompt: str, show: Callable[[str], None] | None) -> Reply:
        model = self._model
        # Bytes that are not text in this locale arrive as surrogates, which tokenizers refuse.
        prompt = prompt.encode(errors="surrogateescape").decode(errors="replace")
        messages = [*self._messages, {"role": "user", "content": prompt}]
        inputs, room = self._fit(messages)
        cache = {"past_key_values": bitfold.PackedCache(model.config)} if self._packed_cache else {}
        streamer = _Streamer(self._tokenizer, show)
        start = time.perf_counter()
        options = {"max_new_tokens": room, "num_beams": 1, "return_dict_in_generate": False, **self._sampling}
        ids = model.generate(**inputs.to(model.device), streamer=streamer, **options, **cache)[0]
        times = streamer.times
        new = ids[-len(times) :].tolist()
        text = self._tokenizer.decode(new, skip_special_tokens=True)
        self._messages = [*messages, {"role": "assistant", "content": text}]
        ends = model.generation_config.eos_token_id
        ended = len(new) < room or new[-1] in (ends if isinstance(ends, list) else [ends])
        timed = len(new) > 1 and times[-1] > times[0]
        return Reply(
            prompt=prompt,
            text=text,
            stop="end" if ended else "length" if room == self._max_new_tokens else "context",
            prompt_tokens=inputs["input_ids"].shape[1],
            new_tokens=len(new),
            seconds=times[-1] - start,
            first_token_seconds=times[0] - start,
            tokens_per_second=(len(new) - 1) / (times[-1] - times[0]) if timed else len(new) / (times[-1] - start),
            kv_cache_bytes=cache["past_key_values"].nbytes if cache else None,
        )
