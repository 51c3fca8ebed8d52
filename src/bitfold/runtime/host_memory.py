"""Host memory that a GPU reads and writes in place."""

import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from bitfold.errors import OutOfMemoryError

_PIECE = 64 << 20


def pinned(size: int, gpu: torch.device) -> Tensor:
    """uint8 zeros. torch's own pinned allocator would round the size up to a power of two."""
    # Whole pages, since CUDA refuses to copy from a neighbour that is only partly pinned.
    spare = np.empty(size + 2 * mmap.PAGESIZE, np.uint8)
    memory = spare[-spare.ctypes.data % mmap.PAGESIZE :][: size + -size % mmap.PAGESIZE]
    # The driver would fault the pages in one by one. It also keeps an error for the thread's next launch.
    with ThreadPoolExecutor(torch.multiprocessing.cpu_count()) as threads:
        list(threads.map(lambda start: memory[start : start + _PIECE].fill(0), range(0, len(memory), _PIECE)))
        if error := threads.submit(_register, memory, gpu).result():
            raise OutOfMemoryError(f"{size:,} bytes of host memory could not be pinned (CUDA error {error}).")
    lent = memory[:size]
    weakref.finalize(lent, _unregister, memory, gpu).atexit = False
    return torch.from_numpy(lent)


def _register(memory: np.ndarray, gpu: torch.device) -> int:
    with torch.cuda.device(gpu):
        return int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, len(memory), 0))


def _unregister(memory: np.ndarray, gpu: torch.device) -> None:
    with torch.cuda.device(gpu):
        torch.cuda.synchronize()
        torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)
