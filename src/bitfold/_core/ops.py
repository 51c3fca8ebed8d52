"""The torch ops, `torch.ops.bitfold.*`. Each takes a valid pack as its bytes and its `Header`.

The ops check every argument but the pack's contents. The `run_*` kernels behind them trust their callers.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bitfold._core import abi, native, staging, torch_compat
from bitfold._core.routes import thresholds
from bitfold._core.routes.dense import run_product
from bitfold._core.routes.grouped import run_grouped
from bitfold.errors import ArgumentError


def run_unpack(blob: Tensor, header: Sequence[int], first: int, count: int) -> Tensor:
    out = blob.new_empty(count, header[1], dtype=torch.bfloat16)
    if count and header[1]:
        matrix = native.matrix(blob, header)
        if staging.homes and count == header[0]:  # An empty `with` would add to every exact call's host time.
            with staging.fetched(matrix) as (matrix,):
                abi.unpack(matrix, first, count, out.data_ptr(), native.context(matrix.device))
        else:
            abi.unpack(matrix, first, count, out.data_ptr(), native.context(matrix.device))
    return out


def _lookup(blob: Tensor, header: Sequence[int], ids: Tensor) -> Tensor:
    out = blob.new_empty((*ids.shape, header[1]), dtype=torch.bfloat16)
    if out.numel():
        ids, context = ids.contiguous(), native.context(blob.get_device())
        abi.lookup(native.matrix(blob, header), ids.data_ptr(), ids.numel(), out.data_ptr(), context)
    return out


def run_partial(x: Tensor, blob: Tensor, header: Sequence[int], first: int, count: int, bias: Tensor | None) -> Tensor:
    """The product with a run of the pack's rows, such as one merged sibling's. It reads no others."""
    rows, flat = header[0], x.reshape(math.prod(x.shape[:-1]), header[1])
    if x.is_cuda and len(flat) > thresholds.MOST_PARTIAL_TOKENS:
        # With an fp32 result, cuBLAS rounds neither split-K's partial sums nor the sum before its bias.
        sums = torch.mm(flat, run_unpack(blob, header, first, count).t(), out_dtype=torch.float32)
        y = (sums if bias is None else sums.add_(bias)).bfloat16()
    else:
        size = math.gcd(rows, first, count)
        ids = torch.arange(first // size, (first + count) // size, device=x.device).repeat(len(flat))
        padded = None if bias is None else F.pad(bias, (first, rows - first - count))
        y = run_grouped(flat, blob, header, rows // size, ids, padded)
    return y.view(*x.shape[:-1], count).detach()  # An op's result must not be a view.


def _grouped_gradient(grad: Tensor, blob: Tensor, header: Sequence[int], groups: int, ids: Tensor) -> Tensor:
    """grad[i] W[ids[i]], unpacking one group at a time."""
    rows = header[0] // groups
    out = grad.new_zeros(len(ids), header[1])
    for group in ids.unique().tolist():
        if 0 <= group < groups:
            chosen = (ids == group).nonzero().squeeze(1)
            out[chosen] = (grad[chosen] @ run_unpack(blob, header, group * rows, rows)).to(out.dtype)
    return out


def _require(holds: object, message: str) -> None:
    if not holds:
        raise ArgumentError(message)


def _check_pack(blob: Tensor, header: Sequence[int]) -> None:
    is_bytes = blob.dtype == torch.uint8 and blob.dim() == 1 and blob.is_contiguous()
    _require(is_bytes and len(header) == 5 and min(header) >= 0, "A pack is a 1-D uint8 tensor and a header of 5.")


def _check(name: str, value: Tensor | None, blob: Tensor, dtype: torch.dtype, shape: Sequence[int] | None) -> None:
    if value is None:
        return
    if value.dtype != dtype or value.device != blob.device:
        raise ArgumentError(f"{name} must be {dtype} on {blob.device}, not {value.dtype} on {value.device}.")
    if shape is not None and value.shape != shape:
        raise ArgumentError(f"{name} must have the shape {tuple(shape)}, not {tuple(value.shape)}.")


def _unpack_shape(blob: Tensor, header: Sequence[int], first: int, count: int) -> Sequence[int]:
    _check_pack(blob, header)
    _require(first >= 0 and count >= 0 and first + count <= header[0], f"Those rows are not among {header[0]}.")
    return count, header[1]


def _lookup_shape(blob: Tensor, header: Sequence[int], ids: Tensor) -> Sequence[int]:
    _check_pack(blob, header)
    _check("ids", ids, blob, torch.int64, None)
    return *ids.shape, header[1]


def _product_shape(x: Tensor, blob: Tensor, header: Sequence[int], bias: Tensor | None) -> Sequence[int]:
    _check_pack(blob, header)
    _check("x", x, blob, torch.bfloat16, (*x.shape[:-1], header[1]))
    _check("bias", bias, blob, torch.bfloat16, (header[0],))
    return *x.shape[:-1], header[0]


def _partial_shape(
    x: Tensor, blob: Tensor, header: Sequence[int], first: int, count: int, bias: Tensor | None
) -> Sequence[int]:
    _require(_unpack_shape(blob, header, first, count)[0], "There must be at least one row.")
    return _product_shape(x, blob, (count, *header[1:]), bias)


def _group_rows(blob: Tensor, header: Sequence[int], groups: int, ids: Tensor) -> int:
    _check_pack(blob, header)
    _check("ids", ids, blob, torch.int64, (ids.numel(),))
    _require(groups > 0 and header[0] % groups == 0, f"{header[0]} rows do not divide into {groups} groups.")
    return header[0] // groups


def _grouped_shape(
    x: Tensor, blob: Tensor, header: Sequence[int], groups: int, ids: Tensor, bias: Tensor | None
) -> Sequence[int]:
    rows, pairs = _group_rows(blob, header, groups, ids), ids.shape[0]
    _check("x", x, blob, torch.bfloat16, (x.shape[0] if x.dim() else 1, header[1]))
    _check("bias", bias, blob, torch.bfloat16, (groups, rows))
    _require(pairs % x.shape[0] == 0 if x.shape[0] else pairs == 0, "Each row of x must have the same number of ids.")
    return pairs, rows


def _gradient_shape(grad: Tensor, blob: Tensor, header: Sequence[int], groups: int, ids: Tensor) -> Sequence[int]:
    _check("grad", grad, blob, torch.bfloat16, (ids.numel(), _group_rows(blob, header, groups, ids)))
    return ids.shape[0], header[1]


def _refuse_transforms(*args: Any) -> Tensor:
    raise ArgumentError(
        "torch.ops.bitfold's products have no rules for torch.func or forward-mode derivatives. "
        "Call bitfold.linear or bitfold.tensor.grouped_linear, which have."
    )


def define_opaque(library: torch.library.Library, schema: str, kernel: Callable[..., Any], fake: Any) -> None:
    """An op that a compiler does not look into. `torch.library.custom_op` would add host time to every call."""
    name = library.define(schema)
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{library.ns}::{name}", fake, lib=library)


LIBRARY = torch.library.Library("bitfold", "FRAGMENT")


def _define(schema: str, kernel: Callable[..., Tensor], checked_shape: Callable[..., Sequence[int]]) -> Any:
    name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    takes_floats = name not in ("unpack", "lookup")

    def run(*args: Any) -> Tensor:
        checked_shape(*args)
        return _refuse_transforms() if takes_floats and torch_compat.transformed() else kernel(*args)

    def fake(like: Tensor, *args: Any) -> Tensor:
        return like.new_empty(checked_shape(like, *args), dtype=torch.bfloat16)

    for backend in ("CPU", "CUDA"):
        LIBRARY.impl(name, run, backend)
    if takes_floats:
        LIBRARY.impl(name, _refuse_transforms, "FuncTorchDynamicLayerFrontMode")
    torch.library.register_fake(f"bitfold::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.bitfold, name).default


unpack = _define("unpack(Tensor blob, int[] header, SymInt first, SymInt count) -> Tensor", run_unpack, _unpack_shape)
lookup = _define("lookup(Tensor blob, int[] header, Tensor ids) -> Tensor", _lookup, _lookup_shape)
product = _define("product(Tensor x, Tensor blob, int[] header, Tensor? bias) -> Tensor", run_product, _product_shape)
partial_product = _define(
    "partial_product(Tensor x, Tensor blob, int[] header, int first, int count, Tensor? bias) -> Tensor",
    run_partial,
    _partial_shape,
)
grouped_product = _define(
    "grouped_product(Tensor x, Tensor blob, int[] header, int groups, Tensor ids, Tensor? bias) -> Tensor",
    run_grouped,
    _grouped_shape,
)
grouped_gradient = _define(
    "grouped_gradient(Tensor grad, Tensor blob, int[] header, int groups, Tensor ids) -> Tensor",
    _grouped_gradient,
    _gradient_shape,
)


def product_gradients(ctx: Any, grad: Tensor, of_x: bool, of_bias: bool) -> tuple[Tensor | None, Tensor | None]:
    """For a product with `ctx.rows` of the saved pack. The operations are those of `F.linear`'s own backward pass."""
    (blob,), header = ctx.saved_tensors, ctx.header
    flat, for_x = grad.reshape(math.prod(grad.shape[:-1]), ctx.rows[1]), None
    if of_x:
        run = run_unpack if type(blob) is Tensor and not torch_compat.observed() else unpack
        for_x = flat.mm(run(blob, header, *ctx.rows)).view(*grad.shape[:-1], header[1])
    return for_x, flat.sum(0) if of_bias else None


def _product_saves(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, blob, ctx.header, *rows, _ = inputs
    ctx.rows = rows or (0, ctx.header[0])
    ctx.save_for_backward(blob)


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    of_x, *between, of_bias = ctx.needs_input_grad
    for_x, for_bias = product_gradients(ctx, grad, of_x, of_bias)
    return for_x, *[None] * len(between), for_bias


def _grouped_saves(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, blob, ctx.header, ctx.groups, ids, *_ = inputs
    ctx.tokens = x.shape[0]
    ctx.save_for_backward(blob, ids)


def _grouped_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    blob, ids = ctx.saved_tensors
    for_x = for_bias = None
    if ctx.needs_input_grad[0]:
        pairs = grouped_gradient(grad, blob, ctx.header, ctx.groups, ids)
        for_x = pairs.unflatten(0, (ctx.tokens, -1)).sum(1) if ctx.tokens else pairs
    if ctx.needs_input_grad[-1]:
        for_bias = (torch.arange(ctx.groups, device=ids.device)[:, None] == ids).to(grad.dtype) @ grad
    return for_x, None, None, None, None, for_bias


def _gradient_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    blob, ids = ctx.saved_tensors
    return grouped_product(grad, blob, ctx.header, ctx.groups, ids, None), None, None, None, None


for _op in (product, partial_product):
    torch.library.register_autograd(_op, _product_backward, setup_context=_product_saves, lib=LIBRARY)
torch.library.register_autograd(grouped_product, _grouped_backward, setup_context=_grouped_saves, lib=LIBRARY)
torch.library.register_autograd(grouped_gradient, _gradient_backward, setup_context=_grouped_saves, lib=LIBRARY)
