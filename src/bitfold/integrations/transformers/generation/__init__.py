"""Makes `model.generate()` replay CUDA graphs. docs/generation.md describes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar

from torch import nn
from transformers import GenerationMixin

from bitfold.integrations.transformers.generation import checks, loop
from bitfold.nn import mixins
from bitfold.nn.cache import PackedCache

Model = TypeVar("Model")


def accelerate_generate(model: Model) -> Model:
    """Gives `model` a subclass of its class, of the same name, that replaces only transformers' decoding loop.

    Nothing is kept on the model or between calls, so it can be copied, moved, changed and deleted as before.
    """
    if isinstance(model, nn.Module) and getattr(type(model), "_sample", None) is GenerationMixin._sample:
        mixins.extend(model, _members)
    return model


def _members(base: Any) -> dict[str, Any]:
    @wraps(base._sample)
    def _sample(self: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if not args and checks.obstacle(self, input_ids, kwargs) is None:
            return loop.sample(self, input_ids, **kwargs)
        with _fusing(self, kwargs):
            return base._sample(self, input_ids, *args, **kwargs)

    @wraps(base._beam_search)
    def _beam_search(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _fusing(self, kwargs):
            return base._beam_search(self, *args, **kwargs)

    return {"_sample": _sample, "_beam_search": _beam_search}


@contextmanager
def _fusing(model: Any, kwargs: dict[str, Any]) -> Iterator[None]:
    """Lets transformers' own loops attend straight to packed pages, unless the model must give bf16's bits."""
    packed = kwargs.get(checks.cache_key(kwargs))
    if not isinstance(packed, PackedCache) or not checks.runs_on(model.device) or checks.is_exact(model):
        yield
        return
    packed._fused = True
    try:
        yield
    finally:
        packed._fused = False
