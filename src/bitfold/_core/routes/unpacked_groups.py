"""Experts on long inputs: unpack a bounded number of them at a time, for torch's grouped product.

It serves where mma.sync is far below the tensor cores' peak, and Hopper's shapes that cannot be sorted.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from bitfold._core import abi, native
from bitfold._core.routes import thresholds

SCRATCH_BYTES = 256 << 20


@cache
def _has_grouped_kernel(device: int, can_sort: bool) -> bool:
    """Elsewhere torch loops over the groups on the host, and waits. On Hopper our sorted route is faster."""
    return device != abi.HOST and torch.cuda.get_device_capability(device)[0] in ((10,) if can_sort else (9, 10))


def is_faster(matrix: abi.Matrix, groups: int, pairs: int, bias: Tensor | None, can_sort: bool) -> bool:
    """A bias would be added to rounded sums, so it rules this route out."""
    rows, cols = matrix.rows // groups, matrix.cols
    fits = 0 < 2 * rows * cols <= SCRATCH_BYTES and not (rows % 8 or cols % 8)
    is_long = pairs >= thresholds.FEWEST_UNPACKED_PAIRS * groups
    return bias is None and is_long and fits and _has_grouped_kernel(matrix.device, can_sort)


def product(matrix: abi.Matrix, groups: int, x: Tensor, ids: Tensor) -> Tensor:
    """Only the device knows where a slice's pairs lie, so each slice gets a full-length input that starts with them."""
    rows, pairs = matrix.rows // groups, len(ids)
    ids, order = ids.sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(groups + 1, device=ids.device))
    steps = torch.arange(pairs, device=ids.device)
    scratch = x.new_empty(min(groups, SCRATCH_BYTES // (2 * rows * matrix.cols)), rows, matrix.cols)
    y = x.new_zeros(pairs + 1, rows)  # The last row takes the results that belong to no pair.
    for first in range(0, groups, len(scratch)):
        count = min(len(scratch), groups - first)
        abi.unpack(matrix, first * rows, count * rows, scratch.data_ptr(), native.context(matrix.device))
        ends = starts[first + 1 : first + count + 1] - starts[first]
        chosen, idle = order[(steps + starts[first]).clamp_(max=pairs - 1)], steps >= ends[-1]
        inputs = x.index_select(0, chosen.masked_fill(idle, 0) // (pairs // len(x)))
        results = F.grouped_mm(inputs, scratch[:count].mT, offs=ends.int())
        # As 8-byte words, rows take a quarter of the threads to move.
        y.view(torch.int64).index_copy_(0, chosen.masked_fill_(idle, pairs), results.contiguous().view(torch.int64))
    return y[:pairs]
