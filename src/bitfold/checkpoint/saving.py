"""Writing a packed folder from tensors in memory."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from bitfold.checkpoint import codec
from bitfold.checkpoint.files import CHUNK_BYTES, hash_file, read_json, write_json
from bitfold.checkpoint.guard import CONFIG, unguarded
from bitfold.checkpoint.header import DTYPES, Entry, Header, header_text, parse_header
from bitfold.checkpoint.manifest import FILE_METADATA, LAYOUTS, MANIFEST, Manifest, Record, WeightFile
from bitfold.checkpoint.packing import finish_folder, stored_entry
from bitfold.checkpoint.staging import staged
from bitfold.errors import ArgumentError

if TYPE_CHECKING:
    import torch

SHARD_BYTES = 5 * 10**9
_HEADER_DTYPES = {f"torch.{torch_name}": name for name, (torch_name, _) in DTYPES.items()}


def _encode(name: str, tensor: torch.Tensor, layout: str) -> tuple[Entry, codec.Bytes, Record]:
    import torch

    from bitfold.tensor import PackedTensor, standalone

    if tensor.is_meta or str(tensor.dtype) not in _HEADER_DTYPES:
        fault = "has no data: it is on the meta device" if tensor.is_meta else f"has the type {tensor.dtype}"
        raise ArgumentError(f"Cannot save tensor {name}, which {fault}.")
    entry = Entry(name, _HEADER_DTYPES[str(tensor.dtype)], tuple(tensor.shape), tensor.numel() * tensor.element_size())
    if isinstance(tensor, PackedTensor):
        pack = codec.Pack(standalone(tensor).blob.cpu().numpy())
        if pack.layout in LAYOUTS and pack.fits(entry.shape):
            return entry, pack.data, codec.record(pack.layout, pack.data, codec.sha256(pack.slices()))
        tensor = tensor.unpack()
    flat = tensor.detach().cpu().contiguous().view(-1)
    source = flat.view(torch.uint8).numpy() if entry.nbytes else np.empty(0, np.uint8)
    return entry, *codec.encode(entry, source, layout)


class _ShardWriter:
    """A header comes first but needs every size, so the data waits in a spool."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._tensors: dict[str, tuple[Entry, Record, int]] = {}

    def add(self, entry: Entry, stored: codec.Bytes, record: Record) -> None:
        self._tensors[entry.name] = entry, record, self._spool.tell()
        self._spool.write(stored.data)

    def write(self, path: Path) -> WeightFile:
        # Packs go first and the rest by falling element size, which keeps every tensor aligned.
        tensors = sorted(self._tensors.values(), key=lambda item: (not item[1].layout, -item[0].element_bytes))
        text = header_text((stored_entry(entry, record) for entry, record, _ in tensors), FILE_METADATA)
        with open(path, "xb") as file:
            file.write(Header(text, {}, {}).to_bytes())
            for _, record, start in tensors:
                self._spool.seek(start)
                for left in range(record.stored_bytes, 0, -CHUNK_BYTES):
                    file.write(self._spool.read(min(left, CHUNK_BYTES)))
        self._spool.seek(0)
        self._spool.truncate()
        self._tensors = {}
        entries = sorted((entry for entry, _, _ in tensors), key=lambda entry: -entry.element_bytes)
        source = parse_header(header_text(entries, {"format": "pt"}), path)
        return WeightFile(source, {entry.name: record for entry, record, _ in tensors})


def _write_shards(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]], layout: str) -> list[WeightFile]:
    """Writes the files "0", "1", ... since their real names hold their count."""
    files: list[WeightFile] = []
    seen = set()
    with tempfile.TemporaryFile(dir=folder) as spool:
        writer = _ShardWriter(spool)
        for name, tensor in tensors:
            if name in seen or name == "__metadata__":
                raise ArgumentError(f"Cannot save: the tensor name {name} is already in use.")
            seen.add(name)
            if spool.tell() >= SHARD_BYTES:
                files.append(writer.write(folder / str(len(files))))
            writer.add(*_encode(name, tensor, layout))
        if not seen:
            raise ArgumentError("Cannot save: there are no tensors.")
        return [*files, writer.write(folder / str(len(files)))]


def _list_files(folder: Path, manifest: Manifest) -> None:
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        name = path.relative_to(folder).as_posix()
        if name not in manifest.weights and name.partition("/")[0] not in manifest.components:
            manifest.files[name] = hash_file(path)


def save(
    path: str | os.PathLike[str],
    tensors: Iterable[tuple[str, torch.Tensor]],
    write_files: Callable[[Path], object] | None = None,
    *,
    stem: str = "model",
    layout: str = "compact",
) -> None:
    """Writes a packed folder, taking one tensor at a time from any device.

    A PackedTensor is stored as it is, and other bf16 matrices are packed in `layout`. `write_files` is given a folder
    for config.json and the like. `path` may exist and hold other files, such as a tokenizer's, but none is replaced.
    """
    layout = codec.file_layout(layout)
    with staged(Path(path).expanduser(), beside_others=True) as folder:
        manifest = Manifest()
        files = _write_shards(folder, tensors, layout)
        for number, file in enumerate(files):
            part = f"-{number + 1:05}-of-{len(files):05}" if len(files) > 1 else ""
            name = (folder / str(number)).rename(folder / f"{stem}{part}.safetensors").name
            manifest.weights[name] = file
        if len(files) > 1:
            places = {tensor: name for name, file in manifest.weights.items() for tensor in file.records}
            total = sum(file.source.data_bytes for file in files)
            index = {"metadata": {"total_size": total}, "weight_map": places}
            write_json(folder / f"{stem}.safetensors.index.json", index)
        if write_files:
            write_files(folder)
        config = None
        if (folder / CONFIG).exists():
            config = unguarded(read_json(folder / CONFIG))
            (folder / CONFIG).unlink()
            write_json(folder / CONFIG, config)
        _list_files(folder, manifest)
        finish_folder(folder, manifest, config)


def save_components(path: str | os.PathLike[str], write: Callable[[Path], object]) -> None:
    """Writes a packed folder whose weights are in subfolders. `write` fills a folder, calling `save` for each."""
    with staged(Path(path).expanduser()) as folder:
        write(folder)
        manifest = Manifest(components=sorted(found.parent.name for found in folder.glob(f"*/{MANIFEST}")))
        if not manifest.components:
            raise ArgumentError("Cannot save: there are no tensors.")
        _list_files(folder, manifest)
        manifest.write(folder)
