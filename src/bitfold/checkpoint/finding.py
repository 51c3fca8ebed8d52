"""From what the user typed to a checkpoint whose headers have all been checked."""

import os
from pathlib import Path
from typing import Any

from bitfold.checkpoint import selection
from bitfold.checkpoint.files import FETCH_AGAIN, MAX_TENSORS, CheckpointError, check_limit, check_name, read_json
from bitfold.checkpoint.folder import Folder
from bitfold.checkpoint.guard import CONFIG, unguarded
from bitfold.checkpoint.header import Header
from bitfold.checkpoint.manifest import MANIFEST, Manifest, WeightFile, read_manifest
from bitfold.checkpoint.model import Checkpoint, Shard, TensorInfo
from bitfold.errors import DamagedError

# The arguments of `resolve` and `locate` that say where a model is. Hugging Face's loaders use the same names.
LOCATION_OPTIONS = ("revision", "subfolder", "token", "cache_dir", "local_files_only")


def resolve(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    variant: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | Path | None = None,
    local_files_only: bool = False,
    download: bool = True,
) -> Checkpoint:
    """Opens a Hub id, a folder or one safetensors file, plain or packed.

    Only the files that make up the model are downloaded. With `download=False` only configs and headers are, and a
    weight file follows when one of its tensors is read.
    """
    folder, file = locate(name, revision, subfolder, token, cache_dir, local_files_only)
    checkpoint = _Opener(variant, download).open(folder, file)
    label = name.name if isinstance(name, Checkpoint) else os.fspath(name)
    checkpoint.name = "/".join(filter(None, [label, subfolder]))
    return checkpoint


def locate(
    name: str | os.PathLike[str],
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | Path | None = None,
    local_files_only: bool = False,
) -> tuple[Folder, str | None]:
    """The folder that `name` means, and the file in it if it names one. Nothing is read."""
    text = os.fspath(name)
    path = Path(os.path.expanduser(text))
    parts = text.rstrip("/").split("/")
    file = None
    if text and os.path.isdir(path):
        folder = Folder(path, text)
    elif text and os.path.lexists(path):
        folder, file = Folder(path.parent, str(path.parent)), path.name
    elif not isinstance(name, str) or parts[0] in ("", ".", "..", "~") or any(map(selection.is_weights, parts[:2])):
        raise CheckpointError(f"{text!r} does not exist. Give a model's folder, its Hub id, or a .safetensors file.")
    else:
        from bitfold.checkpoint.hub import Repository, open_repository

        folder = open_repository(Repository("/".join(parts[:2]), revision, token, cache_dir), local_files_only)
        file = parts.pop() if selection.is_weights(parts[-1]) else None
        subfolder = "/".join(filter(None, [*parts[2:], subfolder]))
    if subfolder:
        folder = folder.child(check_name(subfolder.rstrip("/"), "The subfolder argument"))
    return folder, file


def _config(folder: Folder) -> dict[str, Any] | None:
    return unguarded(read_json(folder.path(CONFIG))) if folder.has(CONFIG) else None


def _top_has_only_copies(folder: Folder, config: dict[str, Any] | None) -> bool:
    """Weight files at a pipeline's top are for other programs, unless one of its parts lives there."""
    if not folder.has(selection.PIPELINE_INDEX):
        return False
    index = read_json(folder.path(selection.PIPELINE_INDEX))
    return not selection.part_at_top(index, config, selection.subfolders(folder))


def _packed_shard(folder: Folder, name: str, file: WeightFile) -> Shard:
    where = folder.root / name
    if not folder.has(name):
        raise CheckpointError(f"{where} is missing, though the manifest lists it. {FETCH_AGAIN}{folder.remark}")
    header = folder.header(name)
    tensors = {}
    for tensor, source in file.source.entries.items():
        record, stored = file.records[tensor], header.entries.get(tensor)
        if stored is None:
            raise DamagedError(f"Tensor {tensor} is missing from {where}. {FETCH_AGAIN}")
        form = ("U8", (record.stored_bytes,)) if record.layout else (source.dtype, source.shape)
        if (stored.dtype, stored.shape) != form or stored.nbytes != record.stored_bytes:
            raise DamagedError(f"Tensor {tensor} in {where} has not the manifest's type and size. {FETCH_AGAIN}")
        tensors[tensor] = TensorInfo(
            tensor, source.dtype, source.shape, source.nbytes, stored.nbytes, record.layout, name, record
        )
    if extra := header.entries.keys() - tensors.keys():
        raise DamagedError(f"Tensor {min(extra)} in {where} is not in the manifest. {FETCH_AGAIN}")
    return Shard(name, header, file.source, tensors, file.shadowed)


def _plain_shards(folder: Folder, chosen: selection.Selection) -> list[Shard]:
    headers: dict[str, Header] = {}
    places = dict(chosen.places)
    for name in chosen.files:
        header = headers[name] = folder.header(name)
        if "bitfold" in header.metadata and any(entry.dtype == "U8" for entry in header.entries.values()):
            raise CheckpointError(
                f"{folder.root / name} was packed by Bitfold, but no {MANIFEST} beside it lists it. "
                "Download or copy the whole packed folder."
            )
        for tensor in header.entries:
            places.setdefault(tensor, name)
        check_limit(len(places), MAX_TENSORS, "tensors", folder.label)
    for tensor, name in chosen.places.items():
        if tensor not in headers[name].entries:
            raise CheckpointError(
                f"Tensor {tensor} is missing from {folder.root / name}, where {chosen.index} puts it. "
                "Fetch both again, from the same revision."
            )
    return [
        Shard(
            name,
            header,
            header,
            {
                e.name: TensorInfo(e.name, e.dtype, e.shape, e.nbytes, e.nbytes, None, name)
                for e in header.entries.values()
            },
            frozenset(tensor for tensor in header.entries if places[tensor] != name),
        )
        for name, header in headers.items()
    ]


class _Opener:
    def __init__(self, variant: str | None, download: bool) -> None:
        self._variant = variant
        self._download = download

    def open(self, folder: Folder, file: str | None) -> Checkpoint:
        if file and not folder.has(file):
            raise CheckpointError(f"{folder.label} has no file {file}. Check the spelling.{folder.remark}")
        if file == CONFIG or (file and file.endswith(selection.PICKLES)):
            advice = "Bitfold never opens pickles, which can run code. " * (file != CONFIG)
            raise CheckpointError(
                f"{folder.root / file} is not a safetensors file. {advice}Give a .safetensors file or its folder."
            )
        if folder.has(MANIFEST):
            manifest = read_manifest(folder.path(MANIFEST))
            if file in (None, MANIFEST, *manifest.weights, *manifest.files):
                return self._packed(folder, manifest, nested=False)
        if self._variant and not file:
            places = [folder, *map(folder.child, selection.subfolders(folder))]
            if not any(selection.usual(place, self._variant) for place in places):
                raise CheckpointError(
                    f"{folder.label} has no weights of the variant {self._variant!r}. Leave the variant out."
                )
        return self._plain(folder, file, nested=False)

    def _packed(self, folder: Folder, manifest: Manifest, nested: bool) -> Checkpoint:
        if nested and manifest.components:
            raise CheckpointError(f"The component {folder.label} has components of its own. {FETCH_AGAIN}")
        # A tokenizer is often saved into the folder afterwards.
        added = [name for name in folder.listing() if selection.is_companion(name) and name != MANIFEST]
        files = list(dict.fromkeys([*manifest.files, *(name for name in added if name not in manifest.weights)]))
        if self._download:
            folder.fetch([*manifest.weights, *selection.needed(files)])
        shards = [_packed_shard(folder, name, file) for name, file in manifest.weights.items()]
        checkpoint = Checkpoint(folder, _config(folder), shards, files, manifest=manifest)
        for name in manifest.components:
            child = folder.child(name)
            checkpoint.components[name] = self._packed(child, read_manifest(child.path(MANIFEST)), nested=True)
        return checkpoint

    def _plain(self, folder: Folder, file: str | None, nested: bool) -> Checkpoint:
        config = _config(folder)
        if file:
            chosen = selection.named(folder, file)
        elif _top_has_only_copies(folder, config):
            chosen = selection.Selection([])
        else:
            found = selection.choose(folder, self._variant, (config or {}).get("transformers_weights"))
            if found is None:
                raise selection.no_weights(folder)
            chosen = found
        # A file with no config beside it stands alone: its neighbours are unrelated.
        listing = [] if file and config is None else folder.listing()
        files = [name for name in listing if selection.is_companion(name) and name not in (MANIFEST, *chosen.files)]
        files += [chosen.index] if chosen.index and chosen.index not in files else []
        parts = [] if file or nested else selection.subfolders(folder)
        components = {}
        for name in parts:
            child = folder.child(name)
            inside = child.listing()
            if child.has(MANIFEST):
                components[name] = self._packed(child, read_manifest(child.path(MANIFEST)), nested=True)
            elif any(selection.is_weights(entry) or entry.endswith(selection.PICKLES) for entry in inside):
                components[name] = self._plain(child, None, nested=True)
            else:
                files += [f"{name}/{entry}" for entry in inside if selection.is_companion(entry)]
        if not chosen.files and not components:
            raise selection.no_weights(folder)
        if self._download:
            folder.fetch([*chosen.files, *selection.needed(files)])
        used = {*chosen.files, *files, *(f"{name}/" for name in parts)}
        left_out = [name for name in listing if name not in used]
        return Checkpoint(folder, config, _plain_shards(folder, chosen), files, left_out, components, named_file=file)
