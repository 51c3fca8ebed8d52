"""Keeps the host's heap from holding on to the memory that packing saves.

glibc serves blocks of up to 32 MiB from its heaps, and shrinks a heap only from the top. Freed bf16 weights lie between
packs that stay, so they would remain resident.
"""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

_LEAST_MAPPED_BYTES = 128 << 10
_TRIM_EVERY_BYTES = 16 << 20  # a trim visits every hole in the heap, which is too slow to do for each small tensor

# Other allocators lack it, and unmap large blocks as they are freed.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_untrimmed_bytes = 0


def mapped_empty(size: int) -> Tensor:
    """Uninitialised bytes that go back to the system as they are freed, whichever thread asked for them."""
    if _malloc_trim is None or size < _LEAST_MAPPED_BYTES:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"Cannot allocate {size:,} bytes.") from error
    return torch.frombuffer(pages, dtype=torch.uint8)


def trim() -> None:
    """Gives the system the pages of every freed block, such as the weights that packs have replaced."""
    global _untrimmed_bytes
    _untrimmed_bytes = 0
    if _malloc_trim:
        _malloc_trim(ctypes.c_size_t(0))


def count_packed(source_bytes: int) -> None:
    """Trims now and then, since whoever packs a weight is about to free it."""
    global _untrimmed_bytes
    _untrimmed_bytes += source_bytes
    if _untrimmed_bytes >= _TRIM_EVERY_BYTES:
        trim()
