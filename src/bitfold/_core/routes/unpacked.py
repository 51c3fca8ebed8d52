"""The route for long inputs on a GPU: unpack a bounded slice of rows, and let cuBLAS multiply it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from bitfold._core import abi, native

# With a bias, cuBLAS may round a small product twice.
_SMALL_OUTPUT = 1 << 22
_HEADER_BYTES = 64

_switch = threading.Lock()


@contextmanager
def _fp32_sums() -> Iterator[None]:
    """By default cuBLAS may round split-K partial sums to bf16. The setting is global, hence the lock."""
    settings = torch.backends.cuda.matmul
    with _switch:
        allowed = settings.allow_bf16_reduced_precision_reduction
        if allowed:
            settings.allow_bf16_reduced_precision_reduction = False
        try:
            yield
        finally:
            if allowed:
                settings.allow_bf16_reduced_precision_reduction = True


def _slices(blob: Tensor, matrix: abi.Matrix, slice_rows: int) -> Iterator[tuple[slice, Tensor]]:
    """Ranges of rows, each with its weights, which last until the next is asked for."""
    if matrix.layout == abi.LAYOUT_PLAIN:
        weights = blob[_HEADER_BYTES : _HEADER_BYTES + 2 * matrix.rows * matrix.cols]
        yield slice(None), weights.view(torch.bfloat16).view(matrix.rows, matrix.cols)
        return
    scratch = blob.new_empty(min(slice_rows, matrix.rows), matrix.cols, dtype=torch.bfloat16)
    context = native.context(matrix.device)
    for first in range(0, matrix.rows, slice_rows):
        count = min(slice_rows, matrix.rows - first)
        abi.unpack(matrix, first, count, scratch.data_ptr(), context)
        yield slice(first, first + count), scratch[:count]


def product(blob: Tensor, matrix: abi.Matrix, x: Tensor, bias: Tensor | None, y: Tensor, slice_rows: int) -> None:
    """Writes x W^T + bias to `y`. cuBLAS takes a leading dimension, so slices land in their columns uncopied."""
    with _fp32_sums():
        for rows, weights in _slices(blob, matrix, slice_rows):
            out = y[:, rows]
            if bias is None:
                torch.mm(x, weights.t(), out=out)
            elif out.numel() <= _SMALL_OUTPUT:
                torch.add(torch.mm(x, weights.t(), out_dtype=torch.float32), bias[rows], out=out)
            else:
                torch.addmm(bias[rows], x, weights.t(), out=out)
