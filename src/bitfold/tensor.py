"""Packing a weight, and multiplying by it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bitfold._core import abi, native, ops, torch_compat
from bitfold._core.tensor import products
from bitfold._core.tensor.packed import PackedTensor, pack_strided
from bitfold._core.tensor.store import Store
from bitfold.errors import ArgumentError
from bitfold.formats import choose_layout

__all__ = ["PackedTensor", "grouped_linear", "linear", "pack"]


def pack(weight: Tensor, layout: str = "auto") -> PackedTensor:
    """Packs a bf16 tensor on its own device, and leaves it as it was."""
    if not isinstance(weight, Tensor):
        raise ArgumentError(f"Only a torch tensor can be packed, not a {type(weight).__name__}.")
    if weight.dtype != torch.bfloat16:
        raise ArgumentError(
            f"Only bf16 can be packed, not {weight.dtype}. If rounding is fine, call .bfloat16() first."
        )
    if weight.layout != torch.strided or not weight.dim():
        raise ArgumentError("Only a dense tensor with at least one dimension can be packed.")
    number = abi.LAYOUTS[choose_layout(layout, for_device=lambda: native.best_layout(weight.device, weight.numel()))]
    return pack_strided(weight.unpack() if isinstance(weight, PackedTensor) else weight.contiguous(), number)


def split_rows(store: Store, heights: Sequence[int]) -> list[PackedTensor]:
    cols = store.header.cols
    return [PackedTensor._over(store, (rows, cols), origin=sum(heights[:i]) * cols) for i, rows in enumerate(heights)]


def standalone(packed: PackedTensor) -> PackedTensor:
    """`packed` if its pack holds just its own rows, as a file's must; otherwise a copy whose pack does."""
    if packed.is_contiguous() and packed.numel() == packed._store.header.rows * packed._store.header.cols:
        return packed
    return pack_strided(packed.unpack(), packed._store.layout)


def autocast(x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None] | None:
    """The operands as autocast would give them to a bf16 product, or None if it asks for another type."""
    if not torch_compat.any_autocast_enabled() or not torch.is_autocast_enabled(kind := x.device.type):
        return x, bias
    if torch.get_autocast_dtype(kind) != torch.bfloat16:
        return None
    eligible = (torch.float32, torch.float16)
    x = x.bfloat16() if x.dtype in eligible else x
    return x, bias.bfloat16() if bias is not None and bias.dtype in eligible else bias


def _check_kinds(x: Tensor, packed: PackedTensor, bias: Tensor | None) -> None:
    if not isinstance(packed, PackedTensor):
        raise ArgumentError(f"The weight is a {type(packed).__name__}. Pack it first, with bitfold.pack.")
    if not isinstance(x, Tensor) or not (bias is None or isinstance(bias, Tensor)):
        raise ArgumentError("The input and the bias must be torch tensors.")


def linear(x: Tensor, packed: PackedTensor, bias: Tensor | None = None, exact: bool = False) -> Tensor:
    """`F.linear`, reading the weight packed. With `exact`, it unpacks the weight to give torch's own bits."""
    if torch.compiler.is_dynamo_compiling():
        return torch.ops.bitfold.linear(x, packed, bias, exact)
    return _linear(x, packed, bias, exact)


def _linear(x: Tensor, packed: PackedTensor, bias: Tensor | None, exact: bool) -> Tensor:
    _check_kinds(x, packed, bias)
    if torch_compat.any_autocast_enabled():
        if (operands := autocast(x, bias)) is None:
            return F.linear(x, packed, bias)
        x, bias = operands
    transformed = torch_compat.transformed()  # then only torch's own operators have every rule that is needed
    if not transformed and (y := products.direct(x, packed, bias, exact or packed.exact)) is not None:
        return y
    if problem := products.mismatch(x, packed, bias):
        raise ArgumentError(problem)
    if transformed:
        return F.linear(x, packed._dense() if exact and not packed.requires_grad else packed, bias)
    if exact and not packed.exact:
        packed = packed.view_as(packed)  # type: ignore[assignment]
        packed.exact = True
    elif not (packed.exact or packed.requires_grad) and (y := products.fused(x, packed, bias)) is not None:
        return y
    # Autograd keeps the packed tensor, and only the product itself sees it unpacked.
    return F.linear(x, packed, bias)


def grouped_linear(
    x: Tensor, packed: PackedTensor, ids: Tensor, bias: Tensor | None = None, exact: bool = False
) -> Tensor:
    """Multiplies each row by the experts that `ids` names, reading no others and never waiting for the device.

    `packed` is [experts, n, cols], `bias` [experts, n], and the result [*ids.shape, n]. `x` is [*ids.shape, cols], or
    lacks the last dimension of `ids` if a token's experts share its row. An id out of range gives zeros.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.ops.bitfold.grouped_linear(x, packed, ids, bias, exact)
    return _grouped_linear(x, packed, ids, bias, exact)


def _grouped_linear(x: Tensor, packed: PackedTensor, ids: Tensor, bias: Tensor | None, exact: bool) -> Tensor:
    _check_kinds(x, packed, bias)
    x, bias = autocast(x, bias) or (x.bfloat16(), bias)
    if problem := products.mismatch(x, packed, bias, dims=3):
        raise ArgumentError(problem)
    if ids.dtype not in (torch.int32, torch.int64) or ids.device != x.device:
        raise ArgumentError(f"Ids must be integers on {x.device}, not {ids.dtype} on {ids.device}.")
    if x.dim() - 1 not in (ids.dim(), ids.dim() - 1) or x.shape[:-1] != ids.shape[: x.dim() - 1]:
        raise ArgumentError(f"Ids of shape {tuple(ids.shape)} do not match an input of shape {tuple(x.shape)}.")
    groups, rows, cols = packed.shape
    flat, pairs = x.reshape(-1, cols), ids.reshape(-1).long()
    if torch_compat.transformed():  # `vmap` cannot choose rows by their values
        inputs, y = flat.repeat_interleave(len(pairs) // max(len(flat), 1), 0), flat.new_zeros(len(pairs), rows)
        for group in range(groups):
            ours = (pairs == group)[:, None]
            y = F.linear(inputs.where(ours, 0), packed[group], None if bias is None else bias[group]).where(ours, y)
        return y.view(*ids.shape, rows)
    if packed._is_whole() and not (exact or packed.exact or packed.requires_grad):
        return products.grouped(flat, packed._store, groups, pairs, bias).view(*ids.shape, rows)
    y = flat.new_zeros(len(pairs), rows)
    for group in pairs.unique().tolist():
        if 0 <= group < groups:
            chosen = (pairs == group).nonzero().squeeze(1)
            inputs = flat[chosen // (len(pairs) // len(flat))]
            y[chosen] = _linear(inputs, packed[group], None if bias is None else bias[group], True)  # type: ignore[arg-type]
    return y.view(*ids.shape, rows)


def define_composite(schema: str, function: object) -> None:
    """Dynamo records such an op as one call, and the compiler behind it then traces `function`."""
    ops.LIBRARY.impl(ops.LIBRARY.define(schema), function, "CompositeImplicitAutograd")


define_composite("linear(Tensor x, Tensor packed, Tensor? bias, bool exact) -> Tensor", _linear)
define_composite(
    "grouped_linear(Tensor x, Tensor packed, Tensor ids, Tensor? bias, bool exact) -> Tensor", _grouped_linear
)
