"""Calls `generate` turn after turn, keeping the KV cache of the tokens that the turns share."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers import BatchFeature, Cache, DynamicCache

import bitfold
from bitfold.cli.chat.template import Prompt
from bitfold.reports.evaluate.scoring import cache_keyword

# Cache layers, by class name. Only the first kind can be cut back; the others forget, so they are copied beforehand.
_GROWING = {"DynamicLayer"}
_SLIDING = {"DynamicSlidingWindowLayer"}
_RECURRENT = {"LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer"}
_EMPTY = {"DummyLayer"}
# Other recurrent models, such as Mamba and Jamba, silently start from a blank state when given several tokens.
RESUMES_RECURRENCE = (
    "bamba",
    "falcon_h1",
    "granitemoehybrid",
    "lfm2",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_next",
)
# Other vision models work out positions or masks from the images at every step, so they must be given them again.
RESUMES_AFTER_IMAGES = ("idefics3", "llava")

# Attention builds a mask of new tokens by all tokens, so a long message is read in chunks that keep it to this size.
_MASK_ELEMENTS = 1 << 24
_LEAST_CHUNK = 512


def shared_length(one: list[int], other: list[int]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


class Generator:
    def __init__(self, model: Any, packed_cache: bool, exact: bool) -> None:
        """With `exact`, each prompt is read whole, as transformers reads it. Reading it in parts rounds otherwise."""
        self._model = model
        config, decoder = model.config, model.config.get_text_config(decoder=True)
        ordinary = _takes_ordinary_cache(model)
        self._packed = packed_cache and ordinary
        kinds = [type(layer).__name__ for layer in DynamicCache(config=config).layers] if ordinary else []
        resumes = decoder.model_type in RESUMES_RECURRENCE
        known = _GROWING | _SLIDING | _EMPTY | (_RECURRENT if resumes else set())
        stateful = getattr(model, "_is_stateful", False) and not resumes
        self._keeps = bool(kinds) and set(kinds) <= known and not (exact or stateful)
        self._growing = [index for index, kind in enumerate(kinds) if kind in _GROWING]
        self._forgetful = [index for index, kind in enumerate(kinds) if kind in _SLIDING | _RECURRENT]
        self._always_masks = bool(_SLIDING.intersection(kinds)) or decoder._attn_implementation == "eager"
        # Past this length, Phi-3 and its kin rotate every key by other angles.
        self._short_rope = getattr(decoder, "original_max_position_embeddings", None) or 0
        self.reused = 0  # tokens of the last prompt that were not read again
        self.packed_bytes: int | None = None  # None if the last answer's cache was not packed
        self.forget()

    def forget(self) -> None:
        self._tokens: list[int] = []
        self._images: Sequence[Any] = ()
        self._cache: Any = None
        self._mark = 0
        self._layers_at_mark: dict[int, Any] = {}

    def generate(self, prompt: Prompt, lasting: int, **options: Any) -> None:
        """Continues `prompt`, whose first `lasting` tokens are expected to begin the next prompt too."""
        ids = prompt.ids
        try:
            # The last token is always read, for its logits.
            shared = shared_length(self._tokens, ids[:-1])
            self._rewind(shared if self._holds_images(prompt, shared) else 0)
            self.reused = len(self._tokens)
            if prompt.images and not self._tokens:
                self._extend(ids, **self._placed(prompt.image_inputs), **options)
                self._images = prompt.images
                if self._model.config.model_type not in RESUMES_AFTER_IMAGES:
                    self.forget()
                return
            if self._keeps and self._forgetful and self.reused < (mark := min(lasting, len(ids) - 1)):
                self._read(ids[:mark], max_new_tokens=1, do_sample=False)
                self._set_mark()
            self._read(ids, **options)
        except BaseException:
            self.forget()  # some layers may be a step ahead of others
            raise

    def _holds_images(self, prompt: Prompt, shared: int) -> bool:
        """Whether the first `shared` cached tokens have all the prompt's images. Any two images have equal tokens."""
        if list(map(id, prompt.images)) != list(map(id, self._images)):
            return False
        return not prompt.images or self._model.config.image_token_id not in prompt.ids[shared:]

    def _placed(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return dict(BatchFeature(inputs).to(device=self._model.device, dtype=self._model.dtype))

    def _set_mark(self) -> None:
        if self._cache is not None:
            self._layers_at_mark = {index: copy.deepcopy(self._cache.layers[index]) for index in self._forgetful}
            self._mark = len(self._tokens)

    def _rewind(self, length: int) -> None:
        if self._forgetful and length < len(self._tokens):
            length = self._mark if self._mark <= length else 0
        if not length or length <= self._short_rope < len(self._tokens):
            self.forget()
        elif surplus := len(self._tokens) - length:
            for index in self._growing:
                self._cache.layers[index].crop(-surplus)
            for index, layer in self._layers_at_mark.items():
                self._cache.layers[index] = copy.deepcopy(layer)
            del self._tokens[length:]

    def _read(self, ids: list[int], **options: Any) -> None:
        """Full attention from the first token on needs no mask, and is quickest in one piece."""
        chunk = max(_LEAST_CHUNK, _MASK_ELEMENTS // len(ids))
        while self._keeps and (self._tokens or self._always_masks) and len(self._tokens) + chunk < len(ids):
            self._extend(ids[: len(self._tokens) + chunk], max_new_tokens=1, do_sample=False)
        self._extend(ids, **options)

    def _extend(self, ids: list[int], **options: Any) -> None:
        if 0 < len(self._tokens) <= self._short_rope < len(ids):
            self.forget()
            self.reused = 0
        model, cache = self._model, self._cache
        if cache is None and self._packed:
            cache = bitfold.PackedCache(model.config)
        if cache is not None:
            options |= {cache_keyword(model): cache, "cache_implementation": None, "use_cache": True}
        tensor = torch.tensor([ids], device=model.device)
        options.setdefault("attention_mask", torch.ones_like(tensor))
        output = model.generate(input_ids=tensor, num_beams=1, return_dict_in_generate=True, **options)
        # Not the one that it was given: a model may swap that for its own, as Phi-3 does when its angles change.
        cache = next((part for part in output.values() if isinstance(part, Cache)), None)
        self.packed_bytes = cache.nbytes if isinstance(cache, bitfold.PackedCache) else None
        tokens = output.sequences[0, :-1].tolist()
        known = type(cache) in (DynamicCache, bitfold.PackedCache)
        if self._keeps and cache is not None and known and cache.get_seq_length() == len(tokens):
            self._cache, self._tokens = cache, tokens
        else:
            self._keeps = False
            self.forget()


def _takes_ordinary_cache(model: Any) -> bool:
    """Some models have a cache of their own design, and some have none."""
    has_one = cache_keyword(model) in inspect.signature(model.forward).parameters
    return has_one and model._supports_default_dynamic_cache() and not model.config.is_encoder_decoder
