"""A pack of which several ranks each want a part. Most of its bytes stay the file's, so the ranks share them."""

import mmap

import numpy as np
import torch

from bitfold.checkpoint import Checkpoint, TensorInfo
from bitfold.checkpoint.files import Bytes, open_file
from bitfold.formats import STEP_COLS, STRIP_ROWS

_HEAD_BYTES = 2048  # more than the header, the code table and the gaps between sections
_TILE_STEPS, _PLANE_BYTES = 8, {"compact": 512, "fast": 768}  # a plane is one step's


def map_pack(checkpoint: Checkpoint, info: TensorInfo, verify: bool) -> torch.Tensor:
    """Call `confirm_unchanged` after the last use, since a write to the file would show in the weights."""
    path, header = checkpoint.path(info.file), checkpoint.shards[info.file].header
    checkpoint.location.confirm_unchanged([info.file])
    with open_file(path) as (file, _):
        stored = np.memmap(file, np.uint8, "c", header.data_start + header.entries[info.name].start, info.stored_bytes)
    _copy_all_but_planes(stored, _PLANE_BYTES[str(info.layout)])
    with torch.inference_mode(False):  # a pack cannot be an inference tensor, and would be copied out of one
        return checkpoint.check_and_wrap(info.name, torch.from_numpy(stored), verify=verify)


def _copy_all_but_planes(mapped: Bytes, plane_bytes: int) -> None:
    """Writes to each page of a copy-on-write pack that says where to read, so that its file cannot change those later.

    The planes, most of a pack, stay shared. No value in them can take a decoder out of bounds.
    """

    def copy(part: Bytes) -> None:
        part[:: mmap.PAGESIZE] |= 0
        part[-1:] |= 0

    copy(mapped[:_HEAD_BYTES])
    rows, cols = (int.from_bytes(mapped[at : at + 8].tobytes(), "little") for at in (8, 16))
    strips, steps = -(-rows // STRIP_ROWS), -(-cols // STEP_COLS)
    row_bytes, column_shifts, offsets = STRIP_ROWS * strips, STEP_COLS * steps, 4 * strips * -(-steps // _TILE_STEPS)
    copy(mapped[: _HEAD_BYTES + row_bytes + column_shifts + offsets])
    copy(mapped[strips * steps * plane_bytes :])
