"""Makes `model.generate()` replay CUDA graphs. docs/guides/generation.md describes it."""

from functools import wraps
from typing import Any, TypeVar

from torch import nn
from transformers import GenerationMixin

from bitfold._pickles import stable
from bitfold.integrations.transformers.cache import PackedCache
from bitfold.integrations.transformers.generation import checks, loop
from bitfold.nn import mixins

Model = TypeVar("Model")


def accelerate_generate(model: Model) -> Model:
    """Gives `model` a subclass of its class, of the same name, that replaces transformers' decoding loop.

    Nothing is kept on the model or between calls, so it can be copied, moved, changed and deleted as before.
    """
    if isinstance(model, nn.Module) and getattr(type(model), "_sample", None) is GenerationMixin._sample:
        mixins.extend(model, generate_mixin)
    return model


@stable
def generate_mixin(base: Any) -> dict[str, Any]:
    @wraps(base._sample)
    def _sample(self: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if not args and checks.obstacle(self, input_ids, kwargs) is None:
            return loop.sample(self, input_ids, **kwargs)
        return base._sample(self, input_ids, *args, **kwargs)

    @wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        """A cache cannot know whether its model must give bf16's bits, so it fuses attention only when told."""
        cache = kwargs.get(checks.cache_key(kwargs))
        if not isinstance(cache, PackedCache) or not checks.may_fuse(self):
            return base.forward(self, *args, **kwargs)
        cache._fused = True
        try:
            return base.forward(self, *args, **kwargs)
        finally:
            cache._fused = False

    return {"_sample": _sample, "forward": forward}
