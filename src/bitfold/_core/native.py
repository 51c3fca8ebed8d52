"""Hands torch's memory, devices and streams to the C library."""

import sys
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from bitfold._core import abi, graph_guard, heap, torch_compat
from bitfold.errors import DeviceError


class Header(NamedTuple):
    """What the library must be told about a valid pack besides its bytes."""

    rows: int
    cols: int
    layout: int
    flags: int
    max_side: int

    @classmethod
    def of(cls, matrix: abi.Matrix) -> "Header":
        return cls(matrix.rows, matrix.cols, matrix.layout, matrix.flags, matrix.max_side)


def ordinal(device: torch.device) -> int:
    if device.type == "cpu":
        return abi.HOST
    if device.type != "cuda":
        raise DeviceError(f"Bitfold runs on CPUs and NVIDIA GPUs, not on '{device}'. Move the tensor to one of them.")
    return torch.cuda.current_device() if device.index is None else device.index


def matrix(blob: Tensor, header: Sequence[int]) -> abi.Matrix:
    """The result is shared: do not change it."""
    if graph_guard.count:
        graph_guard.note(blob.data_ptr())
    return matrix_at(blob.data_ptr(), blob.numel(), blob.get_device(), *header)


@lru_cache(maxsize=4096)
def matrix_at(address: int, size: int, device: int, rows: int, cols: int, *form: int) -> abi.Matrix:
    return abi.Matrix(address, size, rows, cols, device, *form)


def context(device: int, workspace: Tensor | None = None) -> abi.Context:
    """The result may be shared: do not change it."""
    stream, threads = (0, torch.get_num_threads()) if device < 0 else (torch_compat.raw_stream(device), 0)
    if workspace is None:
        return _bare_context(stream, threads)
    return abi.Context(stream, workspace.data_ptr(), workspace.numel(), threads)


@lru_cache(maxsize=64)
def _bare_context(stream: int, threads: int) -> abi.Context:
    return abi.Context(stream, None, 0, threads)


def settle(blob: Tensor) -> Tensor:
    """Makes a pack that was just written safe to use, without waiting for it.

    A product may read its pack while the kernel before it still runs, so that kernel must be some other one.
    """
    if blob.is_cuda:
        blob.new_empty(1).fill_(1)
    return blob


def pack(weights: Tensor, layout: int) -> tuple[Tensor, Header]:
    """Packs a contiguous bf16 matrix on its own device."""
    weights = weights.resolve_neg()
    rows, cols = weights.shape
    device = ordinal(weights.device)
    if device == abi.HOST:
        heap.count_packed(weights.nbytes)
    workspace = weights.new_empty(abi.pack_workspace(rows, cols, device), dtype=torch.uint8)
    call = context(device, workspace)
    size = abi.pack_measure(weights.data_ptr(), rows, cols, layout, device, call)
    blob = weights.new_empty(size, dtype=torch.uint8)
    return blob, Header.of(abi.pack_write(weights.data_ptr(), rows, cols, device, call, blob.data_ptr(), size))


def validate(blob: Tensor) -> Header:
    return Header.of(abi.validate(blob.data_ptr(), blob.numel()))


@cache
def has_kernels(gpu: int) -> bool:
    return gpu < abi.device_count() and bool(abi.get_device_info(gpu).supported)


def _container_room() -> int:
    """Past its container's limit a process is killed without a word. Cached files do not count: they can be dropped."""
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        counts = dict(line.split() for line in Path("/sys/fs/cgroup/memory.stat").read_text().splitlines())
        return max(0, limit - int(counts["anon"]))
    except (OSError, ValueError, KeyError):  # no limit
        return sys.maxsize


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate, counting torch's cache and any cap that it has set."""
    if device.type != "cuda":
        return min(psutil.virtual_memory().available, _container_room())
    index = ordinal(device)
    free, total = torch.cuda.mem_get_info(index)
    if torch.cuda.get_device_properties(index).is_integrated:
        # It shares the host's memory, and the driver does not count the page cache, which can be dropped.
        free = max(free, psutil.virtual_memory().available)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(index))
    return max(0, min(free + torch.cuda.memory_reserved(index), cap) - torch.cuda.memory_allocated(index))


def best_layout(device: torch.device, weights: int, room: int | None = None) -> str:
    """For this many weights in `room` bytes, by default all that are free."""
    if device.type == "cpu" and torch.cuda.device_count():
        return "compact"  # Such weights are most likely waiting for the GPU, whose memory is short.
    room = free_bytes(device) if room is None else room
    return abi.LAYOUT_NAMES[abi.choose_layout(ordinal(device), weights, room)]
