"""From tensors in memory to what a packed file holds."""

from __future__ import annotations

import os
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bitfold.checkpoint import manifest, numpy_packs
from bitfold.checkpoint.atomic_output import staged
from bitfold.checkpoint.file_writer import FileWriter
from bitfold.checkpoint.files import MAX_DIMENSIONS, Bytes
from bitfold.checkpoint.finding import check_opens
from bitfold.checkpoint.header import DTYPES, Entry, header_of
from bitfold.checkpoint.manifest import TensorInfo
from bitfold.errors import ArgumentError
from bitfold.formats import LAYOUTS, choose_layout

if TYPE_CHECKING:
    import torch

    Named = Iterable[tuple[str, torch.Tensor]]

_HEADER_DTYPES = {f"torch.{torch_name}": name for name, (torch_name, _) in DTYPES.items()}


def _encode(name: str, tensor: torch.Tensor, layout: str | None) -> tuple[Bytes, TensorInfo]:
    import torch

    from bitfold.tensor import PackedTensor, standalone

    if not isinstance(tensor, torch.Tensor) or tensor.is_sparse:
        raise ArgumentError(f"Cannot save {name}, which is not a dense tensor.")
    if len(tensor.shape) > MAX_DIMENSIONS:
        raise ArgumentError(f"Cannot save tensor {name}, which has more than {MAX_DIMENSIONS} dimensions.")
    if tensor.is_meta or str(tensor.dtype) not in _HEADER_DTYPES:
        fault = "has no data: it is on the meta device" if tensor.is_meta else f"has the type {tensor.dtype}"
        raise ArgumentError(f"Cannot save tensor {name}, which {fault}.")
    entry = Entry(name, _HEADER_DTYPES[str(tensor.dtype)], tuple(tensor.shape), tensor.numel() * tensor.element_size())
    if isinstance(tensor, PackedTensor):
        pack = numpy_packs.Pack(standalone(tensor).blob.cpu().numpy())
        if layout and pack.layout in LAYOUTS and numpy_packs.fits(pack.rows, pack.cols, entry.shape):
            hashes = numpy_packs.checksum(pack.data), numpy_packs.sha256(pack.slices())
            return pack.data, TensorInfo.of(entry, len(pack.data), pack.layout, *hashes)
        tensor = tensor.unpack()
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    source = flat.view(torch.uint8).numpy() if entry.nbytes else np.empty(0, np.uint8)
    return numpy_packs.encode(entry, source, layout)


def _encoded(tensors: Named, layout: str, unpacked: Container[str] = ()) -> Iterator[tuple[Bytes, TensorInfo]]:
    seen = set()
    for name, tensor in tensors:
        if name in seen or name == "__metadata__":
            raise ArgumentError(f"Cannot save: the tensor name {name} is already in use.")
        seen.add(name)
        yield _encode(name, tensor, None if name in unpacked else layout)
    if not seen:
        raise ArgumentError("Cannot save: there are no tensors.")


def stored_form(
    tensors: Named, layout: str, origin: dict[str, Any], unpacked: Container[str] = ()
) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Host tensors and metadata that any safetensors writer turns into packed files, however it shards them.

    A PackedTensor is stored as it is. Other bf16 matrices are packed in `layout`, except those named in `unpacked`.
    """
    import torch

    state, table, addresses = {}, [], set()
    for data, info in _encoded(tensors, layout, unpacked):
        stored = info.stored_entry()
        # Writers drop or refuse a second name for the same memory.
        data = data.copy() if data.ctypes.data in addresses else data
        addresses.add(data.ctypes.data)
        dtype = getattr(torch, DTYPES[stored.dtype][0])
        flat = torch.from_numpy(data).view(dtype) if len(data) else torch.empty(0, dtype=dtype)
        state[info.name] = flat.view(stored.shape)
        table.append(info)
    return state, manifest.metadata(table, origin | {"saved": True})


def save_file(
    path: str | os.PathLike[str],
    tensors: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]],
    metadata: Mapping[str, str] | None = None,
    *,
    layout: str = "compact",
) -> None:
    """Writes one new packed file, taking a tensor at a time from any device. `metadata` is safetensors' own."""
    layout = choose_layout(layout)
    own = manifest.without_manifest(metadata or {})  # that of a packed file describes that file
    if wrong := [key for key, value in own.items() if not (isinstance(key, str) and isinstance(value, str))]:
        raise ArgumentError(f"Cannot save the metadata {wrong[0]!r}: safetensors takes only strings.")
    out = Path(path).expanduser()
    with staged(out, for_file=True) as file:
        encoded = list(_encoded(tensors.items() if isinstance(tensors, Mapping) else tensors, layout))
        source = header_of((info for _, info in encoded), {"format": "pt"} | own, out)
        writer = FileWriter(file, source, {})
        for data, info in sorted(encoded, key=lambda each: (not each[1].layout, -each[1].element_bytes)):
            writer.append(data, info)
        writer.finish({})
        check_opens(file, out)
