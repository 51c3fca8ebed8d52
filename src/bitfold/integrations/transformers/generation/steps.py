"""Runs a model's prompt and then its decode steps, over a cache that stays in place between two captures."""

import copy
import operator
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from bitfold._core.tensor.store import Store
from bitfold.errors import ArgumentError, BitfoldError
from bitfold.integrations.transformers.cache import PackedCache, PagedCache
from bitfold.integrations.transformers.cache_layers import ORDINARY, Clock, FixedLayer, PagedLayer
from bitfold.integrations.transformers.generation import checks, lean
from bitfold.runtime.graphs import Recorder, ScalarsOnDevice
from bitfold.tensor import PackedTensor

# The tokens to reserve at a time. Growing copies the cache and captures again, which takes about as long as 3 steps.
GROWTH = 256


class Steps:
    """One call of `generate()`. Without a recorder, it runs the same steps uncaptured."""

    def __init__(
        self, model: Any, kwargs: dict[str, Any], steps: int, recorder: Recorder | None, watchful: bool
    ) -> None:
        """`watchful` says that code of the user's runs between steps, which may set an attribute of the model."""
        self.watchful, self.settings = watchful, list[Any]()
        self.model, self.recorder, self.steps_left = model, recorder, steps
        self.key = checks.cache_key(kwargs)
        self.given = kwargs[self.key]
        if not self.given.layers:
            self.given.layers.extend(PagedCache(config=model.config).layers)
        # Blank, so that a layer's memory is freed as soon as pages take over.
        self.blanks = [_blank(layer) for layer in self.given.layers]
        self.cache = self.given
        if not isinstance(self.given, PackedCache):
            self.cache = PagedCache()
            self.cache.layers = self.given.layers
        self.kwargs = kwargs | {self.key: self.cache}
        self.decoder = lean.Decoder(model) if lean.fits(model) else None
        # A needless step past the end of a table of learned positions would be fatal.
        positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        self.last_safe_length = positions if positions and not self.decoder else 1 << 30
        self.clock: Clock | None = None
        self.length = self.kept = 0  # tokens stored, and those of them that count
        self.logits: Tensor | None = None
        self.warm = self.decoder is not None  # other models' kernels may tune themselves on their first run

    def prompt(self, input_ids: Tensor, settings: Any) -> Tensor:
        mask, positions = self.kwargs.get("attention_mask"), self.kwargs["position_ids"]
        self.padding = None if mask is None or bool(mask.all()) else mask.bool()
        self.positions = positions[:, -1:].expand(len(input_ids), 1).clone()
        self.tokens = input_ids.new_empty(len(input_ids), 1)
        self.cache._room = positions.shape[1] + min(self.steps_left, GROWTH)
        if self.decoder and input_ids.numel():
            # Otherwise the device would stop at it, and take the whole CUDA context along.
            rows, (least, most) = len(self.decoder.embed.weight), torch.stack(input_ids.aminmax()).tolist()
            if least < 0 or most >= rows:
                raise ArgumentError(
                    f"The prompt has the id {least if least < 0 else most}, and the model has {rows} tokens. "
                    "Use the model's own tokenizer, or call resize_token_embeddings."
                )
        if self.decoder and self._is_plain(input_ids, settings):
            logits = self.decoder(input_ids, positions, self._attend_prompt)
        else:
            logits = self.model._prefill(input_ids, settings, self.kwargs).logits[:, -1]
        self.length = self.kept = max(layer.get_seq_length() for layer in self._layers())
        self.events, self.weights = _events(), _weights(self.model)
        self.modules = lean.modules_of(self.model) if self.watchful else []
        self.settings = _settings(self.modules)
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        """Queues the step for `tokens`. The next one overwrites its logits, and it counts only after `keep`."""
        was_set = not _same(_settings(self.modules), self.settings)
        if (events := _events()) != self.events or was_set:
            self.events = events
            self._follow_changes(was_set)
        if not self.clock or self.length == self.clock.capacity:
            self._grow()
        replays = self.logits is not None
        self.tokens.copy_(tokens[:, None])
        if self.recorder and self.warm and self.logits is None:
            self._capture(self.recorder)
        if self.recorder and self.logits is not None:
            self.recorder.replay()
        logits = self._run() if self.logits is None else self.logits
        self.length, self.steps_left, self.warm = self.length + 1, self.steps_left - 1, True
        if not replays:  # The model's own code has run, and may have set some.
            self.settings = _settings(self.modules)
        return logits

    def keep(self) -> None:
        self.kept = self.length

    def close(self, wanted: bool) -> None:
        """Leaves the caller's cache as transformers would have, if anyone will look at it."""
        self.logits, self.cache._room = None, 0
        layers = self.cache.layers
        for index, layer in enumerate(layers):
            if not wanted:
                layers[index] = self.blanks[index]
            elif isinstance(layer, PagedLayer) and layer.packed:
                layer.unpin(*((self.length, self.kept) if layer.clock else (layer.length, layer.length)))
            elif isinstance(layer, PagedLayer | FixedLayer):
                layers[index] = layer.restore(self.blanks[index], self.kept if layer.clock else layer.length)

    def _follow_changes(self, was_set: bool) -> None:
        """A logits processor, a streamer or another thread may have changed the model since the last step."""
        weights, self.weights = self.weights, _weights(self.model)
        reason = checks.module_obstacle(self.model, self.tokens.device)
        if not reason and (was_set or weights != self.weights):
            self.logits = None  # The graph holds the old values, and packs that may have been freed.
            if self.decoder and not lean.fits(self.model):
                reason = "its weights are of another kind"
            elif self.decoder:
                self.decoder = lean.Decoder(self.model)
        if reason:
            raise ArgumentError(
                f"The model was changed during generate(), and now {reason}. "
                "Pass disable_compile=True, so that each step runs the model's own code."
            )

    def _layers(self) -> list[Any]:
        return [layer for layer in self.cache.layers if isinstance(layer, (*ORDINARY, PagedLayer, FixedLayer))]

    def _is_plain(self, input_ids: Tensor, settings: Any) -> bool:
        """Whether every token of the prompt sees just the prompt up to itself."""
        count = input_ids.shape[1]
        return (
            self.padding is None
            and self.kwargs.get("inputs_embeds") is None
            and settings.prefill_chunk_size is None
            and self.kwargs["position_ids"].shape[1] == count > 0
            and not any(layer.get_seq_length() or 0 < layer.get_max_length() < count for layer in self._layers())
        )

    def _grow(self) -> None:
        self.logits = None
        capacity = self.length + max(min(self.steps_left, GROWTH), 1)
        self.clock = Clock(self.tokens.new_full((len(self.tokens),), self.length, dtype=torch.int32), capacity)
        for index, layer in enumerate(self.cache.layers):
            if type(layer) in ORDINARY and layer.get_seq_length():
                layer = self.cache.layers[index] = FixedLayer(layer)
            if isinstance(layer, PagedLayer | FixedLayer):
                layer.pin(self.clock, self.length)
        if self.padding is not None:
            self.padding = F.pad(self.padding, (0, capacity - self.padding.shape[1]), value=True).contiguous()

    def _capture(self, recorder: Recorder) -> None:
        try:
            self.logits = recorder.capture(self._run)
        except (RuntimeError, BitfoldError) as error:
            self.recorder = None
            if not self.decoder and not isinstance(error, torch.OutOfMemoryError):
                checks.uncapturable.add(self.model)
            checks.log.warning("Generating without CUDA graphs, as the capture failed: %s", str(error).split("\n")[0])

    def _run(self) -> Tensor:
        clock = self.clock
        assert clock
        clock.lengths.add_(1)
        self.positions.add_(1)
        if self.decoder:
            return self.decoder(self.tokens, self.positions, self._attend)
        clock.before = clock.lengths[0].long() - 1
        clock.updated.clear()
        mask = self.padding
        inputs = {name: self.kwargs[name] for name in (self.key, "use_cache", "logits_to_keep") if name in self.kwargs}
        if mask is None:
            mask = self.tokens.new_ones(len(self.tokens), clock.capacity, dtype=torch.bool)
        inputs |= {"input_ids": self.tokens, "position_ids": self.positions, "attention_mask": mask}
        with ScalarsOnDevice():
            return self.model(**inputs, return_dict=True).logits[:, -1]

    def _heads(self, rows: Tensor) -> Tensor:
        assert self.decoder
        size = self.decoder.head_size
        return rows.view(len(self.tokens), -1, rows.shape[1] // size, size).transpose(1, 2)

    def _attend_prompt(self, index: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        q, k, v = self._heads(queries), self._heads(keys), self._heads(values)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        self.cache._page(index, k, v).extend(k, v)
        return out.transpose(1, 2).reshape(queries.shape)

    def _attend(self, index: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        layer = self.cache.layers[index]
        layer.pages.store(self._heads(keys), self._heads(values))
        return layer.pages.attend(queries, scale, self.padding, layer.sliding_window)


def _events() -> tuple[int, int]:
    """Changes whenever a hook is registered or a packed weight is written, on any model."""
    return RemovableHandle.next_id, Store.made


def _weights(model: Any) -> list[int]:
    found = (each for module in lean.modules_of(model) for each in module._parameters.values() if each is not None)
    return [each._store.serial if isinstance(each, PackedTensor) else each.data_ptr() for each in found]


def _settings(modules: list[Any]) -> list[Any]:
    """Every attribute, and what PEFT keeps in an attribute's dict or list: an adapter's scale, and which are active."""
    found: list[Any] = []
    for module in modules:
        found += (state := vars(module)).values()
        if "_active_adapter" in state:
            scales = state.get("scaling")
            found += [*(scales.values() if isinstance(scales, dict) else ()), *state.get("merged_adapters", ())]
    return found


def _same(now: list[Any], before: list[Any]) -> bool:
    """A processor may set the same number at every step, which is no reason to capture again."""
    if len(now) != len(before):
        return False
    changed = compress(zip(now, before, strict=True), map(operator.is_not, now, before))
    return all(type(new) is type(old) and isinstance(new, int | float | str) and new == old for new, old in changed)


def _blank(layer: Any) -> Any:
    if type(layer) not in ORDINARY:
        return layer
    blank = copy.copy(layer)
    blank.keys, blank.values, blank.is_initialized = None, None, False
    return blank
