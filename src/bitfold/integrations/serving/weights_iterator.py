"""A checkpoint, plain or packed, as the stream of tensors that an engine's loaders take.

Tensors come in order of name, so a layer's pieces come together even if they lie in different files.
"""

import mmap
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open

from bitfold.checkpoint import CheckpointError, TensorInfo, resolve
from bitfold.integrations.prefetch import Prefetcher
from bitfold.integrations.serving.mapped import map_pack
from bitfold.tensor import PackedTensor

Tensors = Iterator[tuple[str, torch.Tensor]]
Unused = Callable[[str], bool] | None

_PAGING_THREADS = 4
_MOST_UNPACKED_BYTES = 512 << 20  # beside the shard of a rank that takes only part of it


class Reader:
    def __init__(self, device: torch.device, verify: bool, sharded: bool = False) -> None:
        self._device = device
        self._verify = verify
        self._sharded = sharded
        self.stored_layout: str | None = None
        self.current: str | None = None  # describes the tensor being loaded, for messages

    def packed(self, model: str, revision: str | None, cache: str | None, unused: Unused = None) -> Tensors:
        checkpoint = resolve(model, revision=revision, cache_dir=cache)
        self.stored_layout = checkpoint.stored_layout
        names = sorted(name for name in checkpoint.tensors if not (unused and unused(name)))
        gpu = self._device if self._device.type == "cuda" else None
        infos = (checkpoint.tensors[name] for name in names)
        whole = {info.name: info for info in infos if not (self._sharded and _is_bulky(info))}
        with closing(Prefetcher(replace(checkpoint, tensors=whole), whole, self._verify, gpu)) as files:
            for name in names:
                if name not in whole:
                    tensor = map_pack(checkpoint, checkpoint.tensors[name], self._verify)
                elif isinstance(tensor := files.take([name])[0], PackedTensor):
                    tensor = tensor.to(self._device).unpack()  # type: ignore[attr-defined]
                yield from self._give(name, tensor)
        checkpoint.confirm_unchanged()

    def plain(self, files: Sequence[str], unused: Unused = None) -> Tensors:
        """The files that the engine chose. They have no checksums, so they are mapped: a rank copies only its shard."""
        if others := [file for file in files if not file.endswith(".safetensors")]:
            raise CheckpointError(f"Bitfold reads only safetensors, not {others[0]}. Convert the checkpoint first.")
        parts = {file: resolve(Path(file)) for file in files}
        if not any(info.dtype == "BF16" for part in parts.values() for info in part.tensors.values()):
            parts[files[0]].require_bf16()
        with ExitStack() as stack:
            opened = {file: stack.enter_context(safe_open(file, "pt")) for file in files}
            homes = {name: opened[file] for file, part in parts.items() for name in part.tensors}
            pool = ThreadPoolExecutor(_PAGING_THREADS)
            stack.callback(pool.shutdown, cancel_futures=True)
            names = sorted(name for name in homes if not (unused and unused(name)))
            if not self._sharded:
                pool.map(lambda name: _page_in(homes[name].get_tensor(name)), names)
            for name in names:
                yield from self._give(name, homes[name].get_tensor(name))

    def _give(self, name: str, tensor: torch.Tensor) -> Tensors:
        self.current = f"{name}, of shape {list(tensor.shape)}"
        yield name, tensor
        self.current = None


def _is_bulky(info: TensorInfo) -> bool:
    """Stacked experts or a large table. Left packed in its file, only the rows that a loader copies are decoded."""
    return bool(info.layout) and ((len(info.shape) == 3 and min(info.shape) > 1) or info.nbytes > _MOST_UNPACKED_BYTES)


def _page_in(tensor: torch.Tensor) -> None:
    """Takes the page faults ahead of the copy to the device, while earlier weights are packed."""
    tensor.reshape(-1).view(torch.uint8).numpy()[:: mmap.PAGESIZE].sum()
