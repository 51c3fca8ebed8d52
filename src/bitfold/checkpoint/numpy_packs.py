"""Packs as NumPy bytes on the host, so that work on files needs neither torch nor a GPU."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash

from bitfold._core import abi
from bitfold.checkpoint.files import CHUNK_BYTES, Bytes
from bitfold.checkpoint.header import Entry
from bitfold.checkpoint.manifest import TensorInfo
from bitfold.checkpoint.threads import spread
from bitfold.config import reason_to_keep
from bitfold.errors import BitfoldError
from bitfold.formats import STRIP_ROWS, matrix_shape

_SLICE_BYTES = 16 << 20  # the most that is decoded at a time, unless one row is more
_SAMPLE_ROWS = 384  # the most that the packer copies, to study them


class Pack:
    """A pack that has passed the library's validation."""

    def __init__(self, data: Bytes, threads: int = 0) -> None:
        self.data = data
        self.threads = threads  # for decoding; 0 is one a core
        self._matrix = abi.validate(data.ctypes.data, len(data))
        self.rows: int = self._matrix.rows
        self.cols: int = self._matrix.cols
        self.layout = abi.LAYOUT_NAMES[self._matrix.layout]

    def decode(self, first: int, count: int) -> Bytes:
        """Up to `count` rows."""
        count = min(count, self.rows - first)
        out = np.empty(2 * count * self.cols, np.uint8)
        abi.unpack(self._matrix, first, count, out.ctypes.data, abi.Context(threads=self.threads))
        return out

    def slice_rows(self, nbytes: int) -> int:
        """The rows in a slice of about this size: whole strips, which decode fastest, unless one is too large."""
        row_bytes = max(1, 2 * self.cols)
        if STRIP_ROWS * row_bytes > _SLICE_BYTES:
            return max(1, _SLICE_BYTES // row_bytes)
        return STRIP_ROWS * max(1, nbytes // (STRIP_ROWS * row_bytes))

    def slices(self) -> Iterator[Bytes]:
        step = self.slice_rows(_SLICE_BYTES)
        return (self.decode(first, step) for first in range(0, self.rows, step))


def fits(rows: int, cols: int, shape: tuple[int, ...]) -> bool:
    """Whether a file may hold a tensor of this shape as a pack of these rows and columns."""
    widths = (shape[-1], math.prod(shape[1:])) if len(shape) > 1 else ()
    return cols in widths and rows * cols == math.prod(shape)


def sha256(slices: Iterable[Bytes]) -> str:
    digest = hashlib.sha256()
    for piece in slices:
        digest.update(piece.data)
    return digest.hexdigest()


def checksum(stored: Bytes) -> str:
    digest = xxhash.xxh3_64()
    digest.update(stored.data)  # unlike the one-shot function, this releases the GIL
    return digest.hexdigest()


def scratch_bytes(entry: Entry) -> int:
    """A bound on the memory that `encode` takes besides the tensor and its pack."""
    return min(entry.nbytes, 2 * _SAMPLE_ROWS * matrix_shape(entry.shape)[1] + entry.nbytes // 16 + CHUNK_BYTES)


def pack_entry(entry: Entry, source: Bytes, layout: str, room: Bytes | None = None) -> Pack | None:
    """The pack, if it is smaller. It is written in `room`, if that is given."""
    rows, cols = matrix_shape(entry.shape)
    workspace = np.empty(abi.pack_workspace(rows, cols, abi.HOST), np.uint8)
    context = abi.Context(workspace=workspace.ctypes.data, workspace_bytes=len(workspace))
    size = abi.pack_measure(source.ctypes.data, rows, cols, abi.LAYOUTS[layout], abi.HOST, context)
    # Checking decodes a row at least, and a huge one must fit in what was saved.
    if size + (2 * cols if 2 * cols > _SLICE_BYTES else 0) >= len(source):
        return None
    data = np.empty(size, np.uint8) if room is None else room[:size]
    abi.pack_write(source.ctypes.data, rows, cols, abi.HOST, context, data.ctypes.data, size)
    return Pack(data, threads=1)


def round_trips(pack: Pack, source: Bytes) -> bool:
    step, row_bytes = pack.slice_rows(CHUNK_BYTES // 2), 2 * pack.cols

    def equal(first: int) -> bool:
        piece = pack.decode(first, step)
        piece ^= source[first * row_bytes :][: len(piece)]
        return not piece.max()

    firsts, at_once = range(0, pack.rows, step), _SLICE_BYTES // (step * row_bytes)
    shares = spread(lambda share: all(map(equal, share)), firsts, len(source), at_once)
    return pack.rows * row_bytes == len(source) and all(shares)


def encode(entry: Entry, source: Bytes, layout: str | None, room: Bytes | None = None) -> tuple[Bytes, TensorInfo]:
    """The bytes to store for a tensor: a pack that decodes to it, where that is smaller, or else its own."""
    with ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(sha256, [source])
        layout = None if reason_to_keep(entry.dtype, entry.shape) else layout
        pack = pack_entry(entry, source, layout, room) if layout else None
        if pack and not round_trips(pack, source):
            raise BitfoldError(
                f"The pack of tensor {entry.name} does not decode to its weights, so nothing was written. "
                "This is a fault in Bitfold or in this machine's memory: please report it."
            )
        stored, layout = (pack.data, pack.layout) if pack else (source, None)
        return stored, TensorInfo.of(entry, len(stored), layout, checksum(stored), hashing.result())
