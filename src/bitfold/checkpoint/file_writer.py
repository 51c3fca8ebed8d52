"""Writing packed weight files. From other files, many tensors are read, hashed, packed and written at once."""

from collections.abc import Callable, Container, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from bitfold.checkpoint import manifest, numpy_packs
from bitfold.checkpoint.atomic_output import sync
from bitfold.checkpoint.files import Bytes
from bitfold.checkpoint.header import Entry, Header, header_text
from bitfold.checkpoint.manifest import Record
from bitfold.checkpoint.model import Checkpoint, Shard
from bitfold.checkpoint.threads import THREADS
from bitfold.config import reason_to_keep
from bitfold.formats import LAYOUTS

_SPARE_BYTES = 16 << 20  # held beyond twice the largest tensor
_FLUSH_BYTES = 256 << 20


class FileWriter:
    """A packed weight file in the making, whose tensors may be written in any order."""

    def __init__(self, path: Path, source: Header, origin: dict[str, Any]) -> None:
        """`origin` must be as long, in JSON, as the one that `finish` will be given."""
        self.path, self.entries, self._source = path, source.entries, source
        self.records: dict[str, Record] = {}
        self._offsets: dict[str, int] = {}
        self._room = self._longest_header(origin)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)

    def _longest_header(self, origin: dict[str, Any]) -> int:
        """The header comes first but depends on the packs' sizes, so it gets all the room that it could need."""
        entries, layout = self.entries.values(), max(LAYOUTS, key=len)
        table = [(entry, Record(layout, entry.nbytes, "0" * 16, "0" * 64)) for entry in entries]
        longest = (replace(entry, shape=(*entry.shape, entry.nbytes), nbytes=0) for entry in entries)
        room = len(header_text(longest, manifest.metadata(table, origin, self._source)))
        room += 2 * len(str(self._source.data_bytes)) * len(entries)
        return room + -(8 + room) % 64

    def write(self, name: str, offset: int, data: Bytes) -> None:
        self._offsets[name] = offset
        with open(self.path, "r+b") as file:
            file.seek(8 + self._room + offset)
            file.write(data.data)

    def finish(self, origin: dict[str, Any]) -> None:
        names = sorted(self.records, key=lambda name: (self._offsets[name], self.records[name].stored_bytes, name))
        table = [(self.entries[name], self.records[name]) for name in names]
        stored = (record.stored_entry(entry) for entry, record in table)
        text = header_text(stored, manifest.metadata(table, origin, self._source)).rstrip().ljust(self._room)
        assert len(text) == self._room
        with open(self.path, "r+b") as file:
            file.write(Header(text, {}, {}).to_bytes())


class Output(FileWriter):
    """The packed copy of one of a checkpoint's files."""

    def __init__(
        self, source: Checkpoint, shard: Shard, path: Path, origin: dict[str, Any], unpacked: Container[str]
    ) -> None:
        super().__init__(path, shard.source, origin)
        self.source, self.shard, self.unpacked = source, shard, unpacked
        self.unflushed = 0
        self.end: Future[int] = Future()  # of the last tensor begun, which is known once that is packed
        self.end.set_result(0)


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


def _in_turn(outputs: list[Output], choose: Callable[[Output], list[Entry]]) -> Iterator[tuple[Output, Entry]]:
    """A tensor from each of several files in turn, since a file takes only one write at a time."""
    for first in range(0, len(outputs), THREADS):
        lists = ([(output, entry) for entry in choose(output)] for output in outputs[first : first + THREADS])
        yield from filter(None, chain.from_iterable(zip_longest(*lists)))


class _Encoder:
    def __init__(self, outputs: list[Output], advance: Callable[[int], None]) -> None:
        largest = max((entry.nbytes for output in outputs for entry in output.entries.values()), default=0)
        self._buffers = _Buffers(2 * largest + _SPARE_BYTES)
        self._advance = advance
        self._running: dict[Future[Record | None], tuple[Output, Entry, Bytes]] = {}
        self._flushes: list[Future[None]] = []
        self._workers, self._hashers, self._flusher = (ThreadPoolExecutor(count) for count in (THREADS + 1, THREADS, 1))

    def close(self) -> None:
        for pool in (self._workers, self._hashers, self._flusher):
            pool.shutdown(cancel_futures=True)

    def run(self, tensors: Iterator[tuple[Output, Entry]], layout: str | None) -> None:
        """Writes each tensor's pack, if that is smaller. Without a layout, writes the tensor itself."""
        for output, entry in tensors:
            self._start(output, entry, layout)
        while self._running:
            self._collect()
        # The system reports a failed flush only once.
        for flush in self._flushes:
            flush.result()

    def _start(self, output: Output, entry: Entry, layout: str | None) -> None:
        # The scratch is allocated elsewhere, and is counted here as pages that nothing touches.
        size = 2 * entry.nbytes + 64 + numpy_packs.scratch_bytes(entry) if layout else entry.nbytes
        while len(self._running) > 2 * THREADS or (buffer := self._buffers.take(size)) is None:
            self._collect()
        start, output.end = output.end, Future()
        job = self._workers.submit(self._encode, output, entry, layout, buffer, start, output.end)
        self._running[job] = output, entry, buffer

    def _collect(self) -> None:
        done = wait(self._running, return_when=FIRST_COMPLETED).done
        # After a fault, results are taken in the order begun, so that every run names the same one.
        for job in list(self._running) if any(job.exception() for job in done) else done:
            output, entry, buffer = self._running.pop(job)
            if record := job.result():
                output.records[entry.name] = record
                self._advance(entry.nbytes)
                output.unflushed += record.stored_bytes
            self._buffers.give_back(buffer)
            # Otherwise the disk would idle until the end.
            if output.unflushed >= _FLUSH_BYTES:
                output.unflushed = 0
                self._flushes.append(self._flusher.submit(sync, output.path))

    def _encode(
        self, output: Output, entry: Entry, layout: str | None, buffer: Bytes, start: Future[int], end: Future[int]
    ) -> Record | None:
        """Tensors are placed in the order begun, so the file does not depend on which thread is quickest."""
        try:
            source = output.source.stored(output.shard.tensors[entry.name], buffer[: entry.nbytes])
            hashing = self._hashers.submit(numpy_packs.sha256, [source])
            room = buffer[entry.nbytes + -entry.nbytes % 64 :]
            pack = numpy_packs.checked_pack(entry, source, layout, room) if layout else None
            stored = pack.data if pack else source[:0] if layout else source
            end.set_result(start.result() + len(stored))
        except BaseException as error:
            end.set_exception(error)
            raise
        output.write(entry.name, start.result(), stored)
        checksum = numpy_packs.checksum(stored)
        record = Record(pack.layout if pack else None, len(stored), checksum, hashing.result())
        return record if pack or not layout else None


def encode(outputs: list[Output], layout: str, advance: Callable[[int], None]) -> None:
    """Writes the data of each output. Packs go first and the rest by falling element size, which aligns them all."""

    def packable(output: Output) -> list[Entry]:
        entries = (entry for name, entry in output.entries.items() if name not in output.unpacked)
        return [entry for entry in entries if not reason_to_keep(entry.dtype, entry.shape)]

    def remaining(output: Output) -> list[Entry]:
        entries = (entry for name, entry in output.entries.items() if name not in output.records)
        return sorted(entries, key=lambda entry: -entry.element_bytes)

    with closing(_Encoder(outputs, advance)) as encoder:
        encoder.run(_in_turn(outputs, packable), layout)
        encoder.run(_in_turn(outputs, remaining), None)
