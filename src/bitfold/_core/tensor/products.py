"""Chooses the op that serves a product with a packed tensor."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bitfold._core import ops, torch_compat
from bitfold._core.routes.grouped import mix_experts
from bitfold._core.tensor.packed import PackedTensor
from bitfold._core.tensor.store import Store
from bitfold.formats import STRIP_ROWS

_PLAIN = (Tensor, torch.nn.Parameter)


def mismatch(x: Tensor, weight: Tensor, bias: Tensor | None, dims: int = 2) -> str | None:
    """Why these cannot be multiplied, if they cannot."""
    shape, device = weight.shape, weight.device
    if len(shape) != dims:
        return f"The weight must have {dims} dimensions, but its shape is {tuple(shape)}."
    if not x.dim() or x.shape[-1] != shape[-1]:
        return f"The input's shape is {tuple(x.shape)}, but a weight of {tuple(shape)} needs rows of {shape[-1]}."
    if bias is not None and bias.shape != shape[:-1]:
        return f"The bias's shape is {tuple(bias.shape)}, but a weight of {tuple(shape)} needs {tuple(shape[:-1])}."
    for name, tensor in (("input", x), ("bias", bias), ("weight", weight)):
        if tensor is not None and tensor.dtype != torch.bfloat16:
            return f"The {name} is {tensor.dtype}, but packed products are bf16. Cast it, or use torch.autocast."
        if tensor is not None and tensor.device != device:
            return f"The {name} is on {tensor.device}, but the weight is on {device}. Move one of them with .to()."
    return None


def _ordinary(x: Tensor, blob: Tensor, bias: Tensor | None) -> bool:
    """Whether a kernel may be called directly, which saves the dispatcher's time."""
    plain = type(x) is Tensor and type(blob) is Tensor and (bias is None or type(bias) in _PLAIN)
    # The dispatcher applies a lazy negation, which memory does not show.
    return plain and not (torch_compat.observed() or x.is_neg() or (bias is not None and bias.is_neg()))


def _differentiated(x: Tensor, bias: Tensor | None) -> bool:
    tracked = x.requires_grad or (bias is not None and bias.requires_grad)
    return tracked and torch.is_grad_enabled() and not torch_compat.below_autograd()


def _exact(x: Tensor, store: Store, bias: Tensor | None, requires_grad: bool) -> Tensor:
    """torch chooses its kernel by the weight's `requires_grad` too, even where no gradient is recorded."""
    weight = ops.run_unpack(store.blob, store.header, 0, store.header.rows)
    return F.linear(x, weight.requires_grad_() if requires_grad else weight, bias)


class _Linear(torch.autograd.Function):
    """A product with a frozen weight, which keeps only the pack for its backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, store: Store, exact: bool) -> Tensor:
        ctx.header, ctx.rows = store.header, (0, store.header[0])
        ctx.save_for_backward(store.blob)
        if exact:  # A view made in here could not be written to later.
            return _exact(x, store, bias, False).detach()
        return ops.run_product(x, store.blob, store.header, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return *ops.product_gradients(ctx, grad, *ctx.needs_input_grad[:2]), None, None


def direct(x: Tensor, weight: PackedTensor, bias: Tensor | None, exact: bool) -> Tensor | None:
    """The common eager call, in as little host time as can be. None for any other, or for bad arguments."""
    store = weight._handle.store
    blob, rows, cols = store.blob, store.header[0], store.header[1]
    if not (rows and _ordinary(x, blob, bias) and weight._rows == (0, rows)):
        return None
    device = blob.device
    if x.dtype is not torch.bfloat16 or x.device != device or not x.ndim or x.shape[-1] != cols:
        return None
    if bias is not None and (bias.dtype is not torch.bfloat16 or bias.device != device or bias.shape != (rows,)):
        return None
    if torch.is_grad_enabled():
        if weight.requires_grad:
            return None
        if x.requires_grad or (bias is not None and bias.requires_grad):
            # For other inputs, torch's own backward pass multiplies in another order.
            return _Linear.apply(x, bias, store, exact) if not exact or x.is_contiguous() else None
    return _exact(x, store, bias, weight.requires_grad) if exact else ops.run_product(x, blob, store.header, bias)


def whole(x: Tensor, store: Store, bias: Tensor | None) -> Tensor:
    """The product with every row of a pack."""
    if not _ordinary(x, store.blob, bias):
        return ops.product(x, store.blob, store.header, bias)
    if _differentiated(x, bias):
        return _Linear.apply(x, bias, store, False)
    return ops.run_product(x, store.blob, store.header, bias)


def grouped(x: Tensor, store: Store, groups: int, ids: Tensor, bias: Tensor | None) -> Tensor:
    run = ops.run_grouped if _ordinary(x, store.blob, bias) and not _differentiated(x, bias) else ops.grouped_product
    return run(x, store.blob, store.header, groups, ids, bias)


def gated_experts(
    x: Tensor, up: PackedTensor, down: PackedTensor, ids: Tensor, weights: Tensor, ranks: int = 1
) -> Tensor | None:
    """A layer of experts with a gated SiLU in one call, or None unless that can serve and needs no gradient."""
    if not x.is_cuda or not _ordinary(x, up.blob, weights) or _differentiated(x, weights):
        return None
    if x.dim() != 2 or ids.dim() != 2 or ids.shape != weights.shape or len(ids) != len(x):
        return None
    if mismatch(x, up, None, dims=3) or ids.dtype not in (torch.int32, torch.int64):
        return None
    if not x.device == down.device == ids.device == weights.device or up.shape[:2] != (len(down), 2 * down.shape[-1]):
        return None
    if any(weight.requires_grad or not weight._is_whole() for weight in (up, down)):
        return None
    return mix_experts(x, up._store.matrix(), down._store.matrix(), len(up), ids, weights, ranks)


def fused(x: Tensor, weight: PackedTensor, bias: Tensor | None) -> Tensor | None:
    """x W^T + bias for checked arguments, or None if the weight is a view that the kernels cannot read."""
    store, (first, count) = weight._store, weight._rows
    rows = store.header.rows
    if not count:
        return None
    if count == rows:
        return whole(x, store, bias)
    if math.gcd(rows, first, count) < min(count, STRIP_ROWS):
        return None
    run = ops.run_partial if _ordinary(x, store.blob, bias) and not _differentiated(x, bias) else ops.partial_product
    return run(x, store.blob, store.header, first, count, bias)


def fill_one_pack(weights: Sequence[Any]) -> bool:
    """Whether the weights are all the rows of one pack, in order. A compiler gives each its own copy of the store."""
    row = 0
    for weight in weights:
        if not isinstance(weight, PackedTensor) or weight._store.serial != weights[0]._store.serial:
            return False
        first, count = weight._rows
        if first != row or not count:
            return False
        row += count
    return row == weights[0]._store.header.rows
