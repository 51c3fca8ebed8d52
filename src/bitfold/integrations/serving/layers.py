"""Which layers are packed, and how they are built and called."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from bitfold.integrations.serving.products import Handle
from bitfold.tensor import PackedTensor

# Models hand these weights to kernels of their own, past the layer's method. All are small.
_READ_DIRECTLY = re.compile(r"(^|\.)(gate|router|shared_expert_gate|conv1d|kv_b_proj|fused_qkv_a_proj\w*)$")
_NARROWEST = 32


def worth_packing(prefix: str, rows: int, cols: int, dtype: torch.dtype) -> bool:
    """Whether a linear layer should be packed."""
    return dtype == torch.bfloat16 and min(rows, cols) >= _NARROWEST and not _READ_DIRECTLY.search(prefix)


def declare(layer: nn.Module, name: str, shape: tuple[int, ...], filled: int | None = None, **attributes: Any) -> None:
    """Gives `layer` a weight that takes no memory until `load` packs it. Loaders fill `filled` elements, or all."""
    # Every element is the same one, so a loader that bypasses `load` fails at its first write.
    weight = nn.Parameter(torch.zeros((), dtype=torch.bfloat16).expand(shape), requires_grad=False)
    vars(weight).update(attributes)
    layer.register_parameter(name, weight)
    mark(layer, name, filled)


def mark(layer: nn.Module, name: str, filled: int | None = None) -> None:
    """Has `load` pack a weight that the layer has already."""
    vars(layer).setdefault("bitfold_weights", {})[name] = filled


def marked(layer: nn.Module) -> dict[str, int | None]:
    return vars(layer).get("bitfold_weights", {})


def handles(layer: Any) -> dict[str, Handle]:
    """By weight name, once the layer is loaded."""
    return layer.bitfold_handles


def hold(layer: nn.Module, name: str, weight: torch.Tensor) -> None:
    layer._parameters[name] = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, requires_grad=False)


class DenseMethod:
    """The method of linear layers, embeddings and heads, in the form that engines share."""

    # What exact mode calls on the unpacked weight.
    bf16_product: Callable[..., torch.Tensor] = staticmethod(F.linear)

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        shape = (sum(output_partition_sizes), input_size_per_partition)
        declare(layer, "weight", shape, input_dim=1, output_dim=0, **attributes)

    def adopt(self, layer: Any, device: torch.device) -> bool:
        """Takes over an embedding or head once it is built: many models build theirs without asking for a method."""
        if layer.weight.dtype != torch.bfloat16 or layer.weight.device.type != device.type:
            return False
        layer.quant_method = self
        mark(layer, "weight")
        return True

    def apply(self, layer: nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return handles(layer)["weight"].linear(x, bias)

    def embedding(self, layer: nn.Module, input_: torch.Tensor) -> torch.Tensor:
        return handles(layer)["weight"].lookup(input_)


@contextmanager
def unpacked(layer: nn.Module) -> Iterator[None]:
    """Lends the layer its bf16 weights, for the engine's own kernels."""
    packs: dict[str, PackedTensor] = {name: getattr(layer, name) for name in marked(layer)}
    try:
        for name, weight in packs.items():
            hold(layer, name, weight.unpack())
        yield
    finally:
        for name, weight in packs.items():
            hold(layer, name, weight)


def rearrange(layer: nn.Module, process: Callable[[nn.Module], None]) -> None:
    """Lets the engine bring the weights into the order that its own kernels read, and packs them in that order."""
    with unpacked(layer):
        process(layer)
        packs = {name: handles(layer)[name].pack(getattr(layer, name).data) for name in marked(layer)}
    for name, weight in packs.items():
        hold(layer, name, weight)
        handles(layer)[name].lent = True
