"""Sharing one tensor's work among threads. Reading, hashing and the native library all release the GIL."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Memory bandwidth gives out before more would help.
THREADS = min(16, os.cpu_count() or 1)
_LEAST_SHARE_BYTES = 16 << 20


def spread(work: Callable[[range], T], items: range, total_bytes: int, most: int = THREADS) -> list[T]:
    """Calls `work` on consecutive parts of `items`, all at once, if they hold enough bytes to pay for threads."""
    count = min(THREADS, most, len(items), total_bytes // _LEAST_SHARE_BYTES)
    if count < 2:
        return [work(items)]
    parts = (items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count))
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, parts))
