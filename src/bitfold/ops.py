"""The torch ops, `torch.ops.bitfold.*`. Each takes a valid pack as its bytes and its `Header`.

They trust their arguments, which `bitfold.tensor` checks.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from bitfold import _lib, _native, _sliced, _sliced_groups
from bitfold.errors import ArgumentError

_ROUTES = {"auto": _lib.ROUTE_AUTO, "mma": _lib.ROUTE_MMA, "wgmma": _lib.ROUTE_WGMMA, "unpack": _lib.ROUTE_UNPACK}
_PAIRS_A_LAUNCH = 1024

# The fields of bitfold_options.
_forced: ContextVar[tuple[int, ...]] = ContextVar("forced", default=(0, 0, 0, 0, 0, 0))


@contextmanager
def forced(
    route: str = "auto",
    block_tokens: int = 0,
    block_rows: int = 0,
    teams: int = 0,
    blocks: int = 0,
    overlap: bool = True,
) -> Iterator[None]:
    """Overrides the planner for this thread's GPU products. For benchmarks and tests."""
    flags = 0 if overlap else _lib.NO_OVERLAP
    token = _forced.set((route_number(route), flags, block_tokens, block_rows, teams, blocks))
    try:
        yield
    finally:
        _forced.reset(token)


def route_number(name: str) -> int:
    if name not in _ROUTES:
        raise ArgumentError(f"There is no route {name!r}. Set BITFOLD_ROUTE to one of {', '.join(_ROUTES)}.")
    return _ROUTES[name]


def _options(device: int, layout: int, fields: tuple[int, ...], asked: str | None, flags: int) -> _lib.Options:
    if device == _lib.HOST or layout == _lib.LAYOUT_PLAIN:
        return _lib.Options(0, flags | fields[1])
    return _lib.Options(fields[0] or route_number(asked or "auto"), flags | fields[1], *fields[2:])


@lru_cache(maxsize=8192)
def _plan(
    header: tuple[int, ...], size: int, device: int, tokens: int, fields: tuple[int, ...], asked: str | None
) -> tuple[_lib.Plan, _lib.Options]:
    rows, cols, layout, flags, max_side = header
    options = _options(device, layout, fields, asked, 0 if device == _lib.HOST else _lib.ALLOW_UNPACK)
    matrix = _lib.Matrix(None, size, rows, cols, device, layout, flags, max_side)
    return _lib.plan_product(matrix, tokens, options), options


def plan(blob: Tensor, header: Sequence[int], tokens: int) -> tuple[_lib.Plan, _lib.Options]:
    """How a product would run now. The results are shared: do not change them."""
    asked = os.environ.get("BITFOLD_ROUTE")
    return _plan(tuple(header), blob.numel(), blob.get_device(), tokens, _forced.get(), asked)


def _rows(x: Tensor, cols: int) -> tuple[Tensor, int]:
    """`x` as evenly spaced rows, and their stride. On a GPU both start on multiples of 16 bytes, as TMA needs."""
    if x.is_contiguous() and (not x.is_cuda or not (cols % 8 or x.data_ptr() % 16)):
        return x, cols
    x = x.reshape(-1, cols)
    stride = x.stride(0)
    if x.stride(1) == 1 and stride >= cols and (not x.is_cuda or not (stride % 8 or x.data_ptr() % 16)):
        return x, stride
    stride = -(-cols // 8) * 8
    return x.new_empty(len(x), stride)[:, :cols].copy_(x), stride


def run_product(x: Tensor, blob: Tensor, header: Sequence[int], bias: Tensor | None) -> Tensor:
    """The kernel of `product`. Eager callers that need no gradient save the dispatcher's time by calling it."""
    rows, cols = header[0], header[1]
    y = x.new_empty((*x.shape[:-1], rows))
    if not y.numel():
        return y
    if not cols:
        return y.zero_() if bias is None else y.copy_(bias)
    tokens = y.numel() // rows
    chosen, options = plan(blob, header, tokens)
    matrix = _native.matrix(blob, header)
    x, stride = _rows(x, cols)
    bias = None if bias is None else bias.contiguous()
    if chosen.route == _lib.ROUTE_UNPACK:
        with torch.no_grad():
            _sliced.product(blob, matrix, x.view(tokens, cols), bias, y.view(tokens, rows), chosen.slice_rows)
        return y
    workspace = blob.new_empty(chosen.workspace_bytes) if chosen.workspace_bytes else None
    context = _native.context(matrix.device, workspace)
    address = None if bias is None else bias.data_ptr()
    _lib.product(matrix, x.data_ptr(), stride, tokens, address, y.data_ptr(), rows, options, context)
    return y


def run_grouped(
    x: Tensor, blob: Tensor, header: Sequence[int], groups: int, ids: Tensor, bias: Tensor | None
) -> Tensor:
    """The kernel of `grouped_product`: each row of the 2-D `x` meets the same number of consecutive `ids`."""
    count, matrix = len(ids), _native.matrix(blob, header)
    if _sliced_groups.suits(matrix, groups, count, bias):
        with torch.no_grad():
            return _sliced_groups.product(matrix, groups, x, ids)
    y = x.new_empty(count, header[0] // groups)
    if not y.numel():
        return y
    repeat, order = count // len(x), None
    if x.is_cuda and count > _PAIRS_A_LAUNCH:
        # Sorted, each launch meets few groups, so a group is read about once rather than once a launch.
        ids, order = ids.sort(stable=True)
        x, repeat = x.index_select(0, order // repeat), 1
    x, stride = _rows(x, matrix.cols)
    ids, bias = ids.contiguous(), None if bias is None else bias.contiguous()
    options = _lib.Options(0, _forced.get()[1])
    address, context = None if bias is None else bias.data_ptr(), _native.context(matrix.device)
    _lib.grouped_product(
        matrix, groups, ids.data_ptr(), count, x.data_ptr(), stride, repeat, address, y.data_ptr(), options, context
    )
    return y if order is None else torch.empty_like(y).index_copy_(0, order, y)


def _unpack(blob: Tensor, header: Sequence[int], first: int, count: int) -> Tensor:
    out = blob.new_empty((count, header[1]), dtype=torch.bfloat16)
    if out.numel():
        _lib.unpack(_native.matrix(blob, header), first, count, out.data_ptr(), _native.context(blob.get_device()))
    return out


def _lookup(blob: Tensor, header: Sequence[int], ids: Tensor) -> Tensor:
    out = blob.new_empty((*ids.shape, header[1]), dtype=torch.bfloat16)
    if out.numel():
        ids, context = ids.contiguous(), _native.context(blob.get_device())
        _lib.lookup(_native.matrix(blob, header), ids.data_ptr(), ids.numel(), out.data_ptr(), context)
    return out


def _grouped_gradient(grad: Tensor, blob: Tensor, header: Sequence[int], groups: int, ids: Tensor) -> Tensor:
    """grad[i] W[ids[i]], unpacking one group at a time."""
    rows = header[0] // groups
    out = grad.new_zeros(len(ids), header[1])
    for group in ids.unique().tolist():
        if 0 <= group < groups:
            chosen = (ids == group).nonzero().squeeze(1)
            out[chosen] = (grad[chosen] @ _unpack(blob, header, group * rows, rows)).to(out.dtype)
    return out


LIBRARY = torch.library.Library("bitfold", "FRAGMENT")


def _define(schema: str, kernel: Any, shape: Any) -> Any:
    name = LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    for backend in ("CPU", "CUDA"):
        LIBRARY.impl(name, kernel, backend)

    def fake(like: Tensor, *args: Any) -> Tensor:
        return like.new_empty(shape(like, *args), dtype=torch.bfloat16)

    torch.library.register_fake(f"bitfold::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.bitfold, name).default


unpack = _define(
    "unpack(Tensor blob, int[] header, SymInt first, SymInt count) -> Tensor",
    _unpack,
    lambda blob, header, first, count: (count, header[1]),
)
lookup = _define(
    "lookup(Tensor blob, int[] header, Tensor ids) -> Tensor",
    _lookup,
    lambda blob, header, ids: (*ids.shape, header[1]),
)
product = _define(
    "product(Tensor x, Tensor blob, int[] header, Tensor? bias) -> Tensor",
    run_product,
    lambda x, blob, header, bias: (*x.shape[:-1], header[0]),
)
grouped_product = _define(
    "grouped_product(Tensor x, Tensor blob, int[] header, int groups, Tensor ids, Tensor? bias) -> Tensor",
    run_grouped,
    lambda x, blob, header, groups, ids, bias: (ids.shape[0], header[0] // groups),
)
grouped_gradient = _define(
    "grouped_gradient(Tensor grad, Tensor blob, int[] header, int groups, Tensor ids) -> Tensor",
    _grouped_gradient,
    lambda grad, blob, header, groups, ids: (ids.shape[0], header[1]),
)


def _product_saves(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, blob, ctx.header, _ = inputs
    ctx.save_for_backward(blob)


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (blob,) = ctx.saved_tensors
    rows = ctx.header[0]
    for_x = grad @ unpack(blob, ctx.header, 0, rows) if ctx.needs_input_grad[0] else None
    for_bias = grad.reshape(-1, rows).sum(0) if ctx.needs_input_grad[-1] else None
    return for_x, None, None, for_bias


def _grouped_saves(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, blob, ctx.header, ctx.groups, ids, _ = inputs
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


torch.library.register_autograd(product, _product_backward, setup_context=_product_saves, lib=LIBRARY)
torch.library.register_autograd(grouped_product, _grouped_backward, setup_context=_grouped_saves, lib=LIBRARY)
