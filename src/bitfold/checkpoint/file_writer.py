"""Writing packed weight files. From other files, many tensors are read, hashed, packed and written at once."""

import os
from collections import deque
from collections.abc import Callable, Container, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bitfold.checkpoint import manifest, numpy_packs
from bitfold.checkpoint.files import Bytes
from bitfold.checkpoint.header import Header, header_text
from bitfold.checkpoint.manifest import Shard, TensorInfo
from bitfold.checkpoint.model import Checkpoint
from bitfold.checkpoint.threads import THREADS
from bitfold.config import reason_to_keep
from bitfold.formats import LAYOUTS

_SPARE_BYTES = 16 << 20  # held beyond twice the largest tensor


class FileWriter:
    """A packed weight file in the making. Packs go first and the rest by falling element size, which aligns all."""

    def __init__(self, path: Path, source: Header, origin: dict[str, Any]) -> None:
        """`origin` must be as long, in JSON, as the one that `finish` will be given."""
        self.path, self._source = path, source
        self.tensors: dict[str, TensorInfo] = {}
        # The header comes first but depends on the packs' sizes, so it gets all the room that it could need.
        entries, layout = source.entries.values(), max(LAYOUTS, key=len)
        table = [TensorInfo.of(entry, entry.nbytes, layout, "0" * 16, "0" * 64) for entry in entries]
        longest = (replace(entry, shape=(*entry.shape, entry.nbytes), nbytes=0) for entry in entries)
        room = len(header_text(longest, manifest.metadata(table, origin, source)))
        room += 2 * len(str(source.data_bytes)) * len(entries)
        self._room = room + -(8 + room) % 64
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "xb") as file:
            file.truncate(8 + self._room)

    def append(self, data: Bytes, info: TensorInfo) -> None:
        self.tensors[info.name] = info
        with open(self.path, "ab") as file:
            file.write(data.data)
            if hasattr(os, "posix_fadvise"):  # This starts the disk, which would otherwise idle until the end.
                os.posix_fadvise(file.fileno(), file.tell() - len(data), len(data), os.POSIX_FADV_DONTNEED)

    def finish(self, origin: dict[str, Any]) -> None:
        stored = (info.stored_entry() for info in self.tensors.values())
        text = header_text(stored, manifest.metadata(self.tensors.values(), origin, self._source))
        text = text.rstrip().ljust(self._room)
        assert len(text) == self._room
        with open(self.path, "r+b") as file:
            file.write(Header(text, {}, {}).to_bytes())


class Copy(NamedTuple):
    """One of a checkpoint's files, on its way into a packed one."""

    source: Checkpoint
    shard: Shard
    writer: FileWriter
    unpacked: Container[str]

    def to_write(self, packs: bool) -> list[TensorInfo]:
        left = [self.shard.tensors[name] for name in self.shard.source.entries if name not in self.writer.tensors]
        if packs:
            return [each for each in left if not (each.name in self.unpacked or reason_to_keep(each.dtype, each.shape))]
        return sorted(left, key=lambda info: -info.element_bytes)

    def encode(self, info: TensorInfo, layout: str | None, buffer: Bytes) -> tuple[Bytes, TensorInfo]:
        source = self.source.stored(info, buffer[: info.nbytes])
        return numpy_packs.encode(info, source, layout, buffer[info.nbytes + -info.nbytes % 64 :])

    def write(self, packs: bool, encoding: Future[tuple[Bytes, TensorInfo]]) -> int:
        """Returns the source's bytes that are done with. A tensor that did not shrink waits for the plain ones."""
        data, info = encoding.result()
        if packs and not info.layout:
            return 0
        self.writer.append(data, info)
        return info.nbytes


class _Buffers:
    """Memory within a budget. It is used again where it can be, since fresh pages cost as much as reading does."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._lent = 0
        self._spare: list[Bytes] = []

    def take(self, size: int) -> Bytes | None:
        """None until enough has come back. What the budget cannot hold is lent only when nothing else is."""
        if self._lent and self._lent + size > self._budget:
            return None
        self._lent += size
        sizes = [len(spare) for spare in self._spare]
        if size in sizes and size <= self._budget:
            return self._spare.pop(sizes.index(size))
        while len(self._spare) > 4 * THREADS or sum(map(len, self._spare)) > max(0, self._budget - self._lent):
            del self._spare[0]
        return np.empty(size, np.uint8)

    def give_back(self, buffer: Bytes) -> None:
        self._lent -= len(buffer)
        self._spare.append(buffer)


def _in_turn(copies: list[Copy], packs: bool) -> Iterator[tuple[int, TensorInfo]]:
    """A tensor from each of several files in turn, with its file's number, since a file takes one write at a time."""
    for first in range(0, len(copies), THREADS):
        numbers = range(len(copies))[first : first + THREADS]
        lists = ([(number, entry) for entry in copies[number].to_write(packs)] for number in numbers)
        yield from filter(None, chain.from_iterable(zip_longest(*lists)))


def write_data(copies: list[Copy], layout: str, advance: Callable[[int], None]) -> None:
    """One thread writes each file, in the order begun, so the file does not depend on which thread is quickest."""
    largest = max((info.nbytes for copy in copies for info in copy.shard.tensors.values()), default=0)
    buffers, running = _Buffers(2 * largest + _SPARE_BYTES), deque[tuple[Future[int], Bytes]]()
    encoders, writers = ThreadPoolExecutor(THREADS + 1), [ThreadPoolExecutor(1) for _ in range(THREADS)]

    def finish_oldest() -> None:
        writing, buffer = running.popleft()
        advance(writing.result())
        buffers.give_back(buffer)

    try:
        for packs in (True, False):
            for number, entry in _in_turn(copies, packs):
                # The scratch is allocated elsewhere, and is counted here as pages that nothing touches.
                size = 2 * entry.nbytes + 64 + numpy_packs.scratch_bytes(entry) if packs else entry.nbytes
                while len(running) > 2 * THREADS or (buffer := buffers.take(size)) is None:
                    finish_oldest()
                encoding = encoders.submit(copies[number].encode, entry, layout if packs else None, buffer)
                running.append((writers[number % THREADS].submit(copies[number].write, packs, encoding), buffer))
                del buffer, encoding  # or they would outlive their place in the budget
            while running:
                finish_oldest()
    finally:
        for pool in (encoders, *writers):
            pool.shutdown(cancel_futures=True)
