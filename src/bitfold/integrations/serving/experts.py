"""A mixture of experts on packed weights: two grouped products, which read only the experts that were chosen."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bitfold._core.tensor.products import gated_experts
from bitfold.integrations.serving.layers import declare, handles
from bitfold.nn.experts import mix

UP, DOWN = "w13_weight", "w2_weight"
UNPACKS_EXPERTS = (
    "Bitfold unpacks a layer's experts for every call, which is slow, because {}. "
    "BITFOLD_SKIP=experts leaves them in bf16."
)
UNUSUAL_EXPERTS = "its own kernels lack their biases, clamps or activation"

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}


@dataclass(frozen=True)
class Experts:
    activation: str
    gated: bool  # an expert's first matrix is its gate above its up projection
    weigh_inputs: bool = False  # the router's weights scale the experts' inputs, not their outputs
    scale: float = 1.0
    ranks: int = 1  # that share the experts out

    def declare(self, layer: nn.Module, count: int, hidden: int, inner: int, **attributes: Any) -> None:
        declare(layer, UP, (count, inner * (2 if self.gated else 1), hidden), **attributes)
        declare(layer, DOWN, (count, hidden, inner), **attributes)

    def __call__(self, layer: nn.Module, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """`weights` and `ids` are [tokens, chosen]. An id of -1 is an expert held elsewhere, and adds nothing."""
        if (total := self._in_one_call(layer, x, weights, ids)) is not None:
            return total
        up, down = handles(layer)[UP].grouped, handles(layer)[DOWN].grouped
        routing = ids.long(), weights.float()
        total = mix(x, *routing, up, self._activate, down, weigh_inputs=self.weigh_inputs, in_place=True)
        return total if self.scale == 1 else total * self.scale

    def _activate(self, inner: Tensor) -> Tensor:
        if not self.gated:
            return ACTIVATIONS[self.activation](inner)
        gate, up = inner.chunk(2, dim=-1)
        return ACTIVATIONS[self.activation](gate) * up

    def _in_one_call(self, layer: nn.Module, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor | None:
        if not self.gated or self.activation != "silu" or self.weigh_inputs or torch.compiler.is_compiling():
            return None
        weights = weights if self.scale == 1 else weights.float() * self.scale
        return gated_experts(x, handles(layer)[UP].weight, handles(layer)[DOWN].weight, ids, weights, self.ranks)


def declare_like(layer: nn.Module, create_weights: Callable[[], None]) -> None:
    """Runs an engine's own `create_weights`, for its shapes and biases, without allocating the experts."""
    with torch.device("meta"):
        create_weights()
    for name, like in list(layer.named_parameters(recurse=False)):
        if name in (UP, DOWN):
            declare(layer, name, like.shape, getattr(like, "weight_loader_numel", None), **vars(like))
        elif like.is_meta:
            real = nn.Parameter(torch.zeros(like.shape, dtype=like.dtype), requires_grad=False)
            vars(real).update(vars(like))
            layer.register_parameter(name, real)
