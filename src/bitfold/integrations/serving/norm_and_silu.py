"""The norm and the SiLU between a layer's products, as ops that an engine can compile and fuse into those products.

They let the next product start, and fetch its weights, while they run. The engines' own kernels make it wait.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from bitfold.integrations.serving.products import Handle, define, handle_of
from bitfold.runtime import epilogues, layer_ops

_OPS = torch.ops.bitfold_serving


def are_faster(device: torch.device, exact: bool, tensor_parallel: int) -> bool:
    """With tensor parallelism an all-reduce lies between, which engines may fuse with their own norm."""
    overlaps = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return overlaps and not exact and tensor_parallel == 1


def gate(original: Callable[..., Tensor], x: Tensor) -> Tensor:
    """In place of an engine's `SiluAndMul`."""
    return _OPS.silu_gate(x) if is_matrix(x) and not x.shape[1] % 16 else original(x)


def gated_product(x: Tensor, weight: Handle) -> Tensor:
    """For an engine that compiles nothing, so that `fuse` cannot."""
    return _OPS.gated(x, None, weight.key, weight.rows)


def norm(
    original: Callable[..., Any], module: Any, x: Tensor, residual: Tensor | None = None, *more: Any, **named: Any
) -> Any:
    """In place of an engine's `RMSNorm`, which keeps the calls that ask for more than a sum and its norm."""
    plain = all(value is None for value in (*more, *named.values())) and module.weight.dtype == torch.bfloat16
    if not (plain and is_matrix(x) and is_matrix(residual)) or x.shape[1] % 8 or x.shape[1] > layer_ops.WIDEST_NORM:
        return original(x, residual, *more, **named)
    return _OPS.sum_norm(x, residual, module.weight, module.variance_epsilon)


def is_matrix(x: object) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.bfloat16 and x.dim() == 2


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and not x.data_ptr() % 16 else x.clone(memory_format=torch.contiguous_format)


def _silu_gate(x: Tensor) -> Tensor:
    return layer_ops.silu_gate(_dense(x))


def _sum_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape)
    return layer_ops.add_norm(_dense(x), _dense(residual.expand_as(x)), _dense(weight), epsilon, total), total


def _gated(x: Tensor, bias: Tensor | None, key: Tensor, width: int) -> Tensor:
    if packs := handle_of(key).whole_pack_for(x, bias):
        return epilogues.gated(x, *packs)
    return _silu_gate(_OPS.linear(x, bias, key, width))


def _normed(
    x: Tensor, bias: Tensor | None, key: Tensor, width: int, residual: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    if not (packs := handle_of(key).whole_pack_for(x, bias)):
        return _sum_norm(_OPS.linear(x, bias, key, width), residual, weight, epsilon)
    total = x.new_empty(x.shape[0], width)
    norm = (
        _dense(residual if residual.shape == total.shape else residual.expand_as(total)),
        _dense(weight),
        epsilon,
        total,
    )
    return epilogues.normed(x, packs[0], *norm, packs[1]), total


def _two_like(x: Tensor, width: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], width), x.new_empty(x.shape[0], width)


_PRODUCT, _NORM = "Tensor x, Tensor? bias, Tensor key, int width", "Tensor residual, Tensor weight, float epsilon"
define("silu_gate(Tensor x) -> Tensor", _silu_gate, lambda x: x.new_empty(x.shape[0], x.shape[1] // 2))
define(f"sum_norm(Tensor x, {_NORM}) -> (Tensor, Tensor)", _sum_norm, lambda x, *_: _two_like(x, x.shape[1]))
define(f"gated({_PRODUCT}) -> Tensor", _gated, lambda x, bias, key, width: x.new_empty(x.shape[0], width // 2))
define(f"normed({_PRODUCT}, {_NORM}) -> (Tensor, Tensor)", _normed, lambda x, bias, key, width, *_: _two_like(x, width))


def fuse(graph: fx.Graph) -> None:
    """A pass over a functional graph: a product joins the SiLU or the norm that alone reads its result."""
    for apart, fused in ((_OPS.silu_gate, _OPS.gated), (_OPS.sum_norm, _OPS.normed)):
        for node in graph.find_nodes(op="call_function", target=apart.default):
            product, *others = node.args
            if product.target is _OPS.linear.default and len(product.users) == 1 and product not in others:
                node.target, node.args = fused.default, (*product.args, *others)
                node.meta.pop("eager_input_vals", None)  # of the old arguments
                graph.erase_node(product)
