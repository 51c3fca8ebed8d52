"""The host memory through which a load's tensors pass on their way to a GPU."""

import mmap
import weakref

import numpy as np
import torch
from torch import Tensor

from bitfold.checkpoint.files import Bytes
from bitfold.errors import OutOfMemoryError
from bitfold.runtime import host_memory


class PinnedBuffer:
    """One block that is lent in parts. A part is free again once nothing refers to it.

    Fresh memory costs more in page faults than filling it does, so a load pays for it once.
    """

    def __init__(self, size: int, gpu: torch.device) -> None:
        try:
            self._memory = host_memory.pinned(_in_pages(size), gpu).numpy()
        except OutOfMemoryError:  # Where the system allows no more, pageable memory will do.
            self._memory = np.empty(_in_pages(size), np.uint8)
        self._gpu = gpu
        self._lent: dict[range, weakref.ref[Bytes]] = {}

    def lend(self, size: int) -> Tensor | None:
        """The first gap that is large enough, as a uint8 tensor."""
        self._lent = {span: part for span, part in self._lent.items() if part() is not None}
        start = 0
        for span in sorted(self._lent, key=lambda span: span.start):
            if start + size <= span.start:
                break
            start = _in_pages(span.stop)
        if start + size > len(self._memory):
            return None
        # A borrower may have let go of a part that its non-blocking copy still reads.
        torch.cuda.current_stream(self._gpu).synchronize()
        part = self._memory[start : start + size]
        self._lent[range(start, start + size)] = weakref.ref(part)
        return torch.from_numpy(part)


def _in_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE
