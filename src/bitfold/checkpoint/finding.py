"""From what the user typed to a checkpoint whose headers have all been checked."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from bitfold.checkpoint import casting, contents, selection
from bitfold.checkpoint.addresses import hub_name
from bitfold.checkpoint.files import FETCH_AGAIN, MAX_TENSORS, CheckpointError, check_limit, check_name, read_json
from bitfold.checkpoint.folder import Folder
from bitfold.checkpoint.guard import CONFIG
from bitfold.checkpoint.header import Entry, Header, header_of
from bitfold.checkpoint.manifest import MANIFEST, Manifest, WeightFile, embedded_manifest, read_manifest
from bitfold.checkpoint.model import Checkpoint, Shard, TensorInfo, read_config
from bitfold.errors import DamagedError

# The arguments of `resolve` and `locate` that say where a model is. Hugging Face's loaders use the same names.
LOCATION_OPTIONS = ("revision", "subfolder", "token", "cache_dir", "local_files_only")

_NOT_A_HUB_ID = re.compile(r"^(|\.|\.\.|~|[A-Za-z]:)(/|$)|\\")  # a path's start, or Windows' separator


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
    dtype: object = None,
) -> Checkpoint:
    """Opens a Hub id, a folder or one safetensors file, plain or packed.

    Only the files that make up the model are downloaded. With `download=False` only configs and headers are, and a
    weight file follows when one of its tensors is read. With `dtype="bfloat16"`, a plain checkpoint's fp16, fp32 and
    fp64 tensors appear as bf16, and `cast_report` tells what that changes.
    """
    folder, file = locate(name, revision, subfolder, token, cache_dir, local_files_only)
    cast = casting.is_wanted(dtype) or (isinstance(name, Checkpoint) and any(part.is_cast for _, part in name.walk()))
    checkpoint = _Opener(variant, download, cast).open(folder, file)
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
    text, revision = hub_name(os.fspath(name), revision)
    path = Path(os.path.expanduser(text))
    parts = text.rstrip("/").split("/")
    file = None
    if text and os.path.isdir(path):
        folder = Folder(path, text)
    elif text and os.path.lexists(path):
        folder, file = Folder(path.parent, str(path.parent)), path.name
    elif not isinstance(name, str) or _NOT_A_HUB_ID.search(text) or any(map(selection.is_weights, parts[:2])):
        raise CheckpointError(f"{text!r} does not exist. Give a model's folder, its Hub id, or a .safetensors file.")
    else:
        from bitfold.checkpoint.hub import Repository, open_repository

        folder = open_repository(Repository("/".join(parts[:2]), revision, token, cache_dir), local_files_only)
        file = parts.pop() if selection.is_weights(parts[-1]) else None
        subfolder = "/".join(filter(None, [*parts[2:], subfolder]))
    if subfolder:
        folder = folder.child(check_name(subfolder.rstrip("/"), "The subfolder argument"))
    return folder, file


def _top_has_only_copies(folder: Folder, config: dict[str, Any] | None) -> bool:
    """Weight files at a pipeline's top are for other programs, unless one of its parts lives there."""
    if not folder.has(selection.PIPELINE_INDEX):
        return False
    index = read_json(folder.path(selection.PIPELINE_INDEX))
    return not selection.part_at_top(index, config, selection.subfolders(folder))


def _packed_shard(folder: Folder, name: str, header: Header, file: WeightFile) -> Shard:
    where = folder.root / name
    tensors = {}
    for tensor, source in file.source.entries.items():
        record, stored = file.records[tensor], header.entries.get(tensor)
        if stored is None:
            raise DamagedError(f"Tensor {tensor} is missing from {where}. {FETCH_AGAIN}")
        if replace(stored, start=0) != replace(record.stored_entry(source), start=0):
            raise DamagedError(f"Tensor {tensor} in {where} has not the manifest's type and size. {FETCH_AGAIN}")
        tensors[tensor] = TensorInfo(
            tensor, source.dtype, source.shape, source.nbytes, stored.nbytes, record.layout, name, record
        )
    if extra := header.entries.keys() - tensors.keys():
        raise DamagedError(f"Tensor {min(extra)} in {where} is not in the manifest. {FETCH_AGAIN}")
    return Shard(name, header, file.source, tensors, file.shadowed)


def _plain_shard(folder: Folder, name: str, header: Header, cast: bool) -> Shard:
    if "bitfold" in header.metadata and any(entry.dtype == "U8" for entry in header.entries.values()):
        raise CheckpointError(
            f"{folder.root / name} was packed by Bitfold, but no {MANIFEST} beside it lists it. "
            "Download or copy the whole packed folder."
        )
    source = header
    types = {e.name: e.dtype for e in header.entries.values() if cast and e.dtype in casting.FLOATS}
    if types:
        entries = (
            Entry(e.name, "BF16", e.shape, 2 * e.nbytes // e.element_bytes) if e.name in types else e
            for e in header.entries.values()
        )
        source = header_of(entries, header.metadata, folder.root / name)
    tensors = {
        e.name: TensorInfo(e.name, e.dtype, e.shape, e.nbytes, e.nbytes, None, name, cast_from=types.get(e.name))
        for e in source.entries.values()
    }
    return Shard(name, header, source, tensors, frozenset())


def _chosen_shards(folder: Folder, chosen: selection.Selection, cast: bool) -> tuple[list[Shard], Manifest | None]:
    """Each file is plain, or holds its own manifest."""
    headers: dict[str, Header] = {}
    places = dict(chosen.places)
    for name in chosen.files:
        header = headers[name] = folder.header(name)
        for tensor in header.entries:
            places.setdefault(tensor, name)
        check_limit(len(places), MAX_TENSORS, "tensors", folder.label)
    for tensor, name in chosen.places.items():
        if tensor not in headers[name].entries:
            raise CheckpointError(
                f"Tensor {tensor} is missing from {folder.root / name}, where {chosen.index} puts it. "
                "Fetch both again, from the same revision."
            )
    shards, manifest = [], Manifest()
    for name, header in headers.items():
        if own := embedded_manifest(header, folder.root / name):
            (manifest.weights[name],), manifest.source = own.weights.values(), own.source
            shard = _packed_shard(folder, name, header, manifest.weights[name])
        else:
            shard = _plain_shard(folder, name, header, cast)
        shards.append(replace(shard, shadowed=frozenset(tensor for tensor in header.entries if places[tensor] != name)))
    return shards, manifest if manifest.weights else None


class _Opener:
    def __init__(self, variant: str | None, download: bool, cast: bool) -> None:
        self._variant = variant
        self._download = download
        self._cast = cast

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
        added = [name for name in contents.companions(folder) if name not in manifest.weights]
        files = list(dict.fromkeys([*manifest.files, *added]))
        others = self._account(folder, list(manifest.weights), files, manifest.components)
        shards = []
        for name, file in manifest.weights.items():
            if not folder.has(name):
                raise CheckpointError(
                    f"{folder.root / name} is missing, though the manifest lists it. {FETCH_AGAIN}{folder.remark}"
                )
            shards.append(_packed_shard(folder, name, folder.header(name), file))
        components = {name: self._packed_part(folder.child(name)) for name in manifest.components}
        return Checkpoint(folder, shards, files, [name for name in others if name != MANIFEST], components, manifest)

    def _packed_part(self, folder: Folder) -> Checkpoint:
        return self._packed(folder, read_manifest(folder.path(MANIFEST)), nested=True)

    def _plain(self, folder: Folder, file: str | None, nested: bool) -> Checkpoint:
        chosen = selection.named(folder, file) if file else self._choose(folder)
        # A file with no config beside it stands alone: its neighbours are unrelated.
        alone = file and not folder.has(CONFIG)
        files = [] if alone else [name for name in contents.companions(folder) if name not in chosen.files]
        files += [chosen.index] if chosen.index and chosen.index not in files else []
        components = {}
        for name in [] if file or nested else selection.subfolders(folder):
            child = folder.child(name)
            if child.has(MANIFEST):
                components[name] = self._packed_part(child)
            elif any(selection.is_weights(entry) or entry.endswith(selection.PICKLES) for entry in child.listing()):
                components[name] = self._plain(child, None, nested=True)
            else:
                files += [f"{name}/{entry}" for entry in contents.companions(child)]
        if not chosen.files and not components:
            raise selection.no_weights(folder)
        others = self._account(folder, chosen.files, files, components)
        shards, manifest = _chosen_shards(folder, chosen, self._cast)
        return Checkpoint(folder, shards, files, [] if alone else list(others), components, manifest, file)

    def _choose(self, folder: Folder) -> selection.Selection:
        config = read_config(folder)
        if _top_has_only_copies(folder, config):
            return selection.Selection([])
        if found := selection.choose(folder, self._variant, (config or {}).get("transformers_weights")):
            return found
        raise selection.no_weights(folder)

    def _account(self, folder: Folder, weights: list[str], files: list[str], parts: Iterable[str]) -> Iterator[str]:
        """Fetches the model's files and notes their versions. Gives all else that the folder holds."""
        if self._download:
            folder.fetch([*weights, *contents.needed(files)])
        folder.watch([*weights, *files])
        return contents.others(folder, [*weights, *files, *(f"{name}/" for name in parts)])
