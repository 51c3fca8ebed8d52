"""The route for long inputs on a GPU: unpack a bounded slice of rows, and let cuBLAS multiply it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from bitfold import _lib, _native

# With a bias, cuBLAS may round a small product twice.
_SMALL_OUTPUT = 1 << 22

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


def product(matrix: _lib.Matrix, x: Tensor, bias: Tensor | None, y: Tensor, slice_rows: int) -> None:
    """Writes x W^T + bias to `y`. cuBLAS takes a leading dimension, so slices land in their columns uncopied."""
    scratch = x.new_empty(min(slice_rows, matrix.rows), matrix.cols)
    context = _native.context(matrix.device)
    with _fp32_sums():
        for first in range(0, matrix.rows, slice_rows):
            count = min(slice_rows, matrix.rows - first)
            _lib.unpack(matrix, first, count, scratch.data_ptr(), context)
            weights, out = scratch[:count].t(), y[:, first : first + count]
            if bias is None:
                torch.mm(x, weights, out=out)
            elif out.numel() <= _SMALL_OUTPUT:
                torch.add(torch.mm(x, weights, out_dtype=torch.float32), bias[first : first + count], out=out)
            else:
                torch.addmm(bias[first : first + count], x, weights, out=out)
