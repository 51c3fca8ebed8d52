"""A product with one matrix."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from bitfold._core import abi, native, staging
from bitfold._core.routes import planning, unpacked


def aligned_rows(x: Tensor, cols: int) -> tuple[Tensor, int]:
    """`x` as evenly spaced rows, and their stride. On a GPU both start on multiples of 16 bytes, as TMA needs."""
    if x.is_contiguous() and (not x.is_cuda or not (cols % 8 or x.data_ptr() % 16)):
        return x, cols
    x = x.reshape(-1, cols)
    stride = x.stride(0)
    if x.stride(1) == 1 and stride >= cols and (not x.is_cuda or not (stride % 8 or x.data_ptr() % 16)):
        return x, stride
    stride = -(-cols // 8) * 8
    return x.new_empty(len(x), stride)[:, :cols].copy_(x), stride


def run_product(
    x: Tensor, blob: Tensor, header: Sequence[int], bias: Tensor | None, next_pack: abi.Matrix | None = None
) -> Tensor:
    """The kernel of `product`. Eager callers that need no gradient save the dispatcher's time by calling it.

    `next_pack` is the pack likely to be multiplied next. It must outlive the call, and any CUDA graph that captures it.
    """
    rows, cols = header[0], header[1]
    *leading, _ = x.shape
    y, tokens = x.new_empty(*leading, rows), math.prod(leading)
    if not (tokens and rows):
        return y
    if not cols:
        return y.zero_() if bias is None else y.copy_(bias)
    matrix, options, slice_rows, workspace_bytes = planning.call(blob, header, tokens)
    x, stride = aligned_rows(x, cols)
    bias = None if bias is None else bias.contiguous()
    if slice_rows:
        with torch.no_grad(), staging.fetched(matrix) as (matrix,):
            unpacked.product(blob, matrix, x.view(tokens, cols), bias, y.view(tokens, rows), slice_rows)
        return y
    workspace = blob.new_empty(workspace_bytes) if workspace_bytes else None
    address, context = None if bias is None else bias.data_ptr(), native.context(matrix.device, workspace)
    if not staging.homes:  # An empty `with` would add a thirtieth to the call's host time.
        abi.product(matrix, x.data_ptr(), stride, tokens, address, y.data_ptr(), rows, options, context, next_pack)
        return y
    with staging.fetched(matrix) as (matrix,):
        abi.product(matrix, x.data_ptr(), stride, tokens, address, y.data_ptr(), rows, options, context, next_pack)
    return y


def scratch_bytes(blob: Tensor, header: Sequence[int], tokens: int) -> int:
    """What a product allocates besides its result, with or without an epilogue."""
    chosen, _ = planning.plan(blob, header, tokens)
    normed, _ = planning.plan(blob, header, tokens, abi.EPILOGUE_NORM)
    return max(chosen.workspace_bytes, normed.workspace_bytes) + 2 * min(chosen.slice_rows, header[0]) * header[1]
