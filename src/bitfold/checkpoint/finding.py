"""From what the user typed to a checkpoint whose headers have all been checked."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitfold.checkpoint import casting, contents, inventory, manifest, selection
from bitfold.checkpoint.addresses import hub_name
from bitfold.checkpoint.files import MAX_TENSORS, CheckpointError, check_limit, check_name, read_json
from bitfold.checkpoint.folder import Folder
from bitfold.checkpoint.guard import CONFIG
from bitfold.checkpoint.header import Entry, header_of
from bitfold.checkpoint.inventory import INVENTORY, Inventory
from bitfold.checkpoint.manifest import Shard, TensorInfo
from bitfold.checkpoint.model import Checkpoint, read_config
from bitfold.errors import BitfoldError, DamagedError

# The arguments of `resolve` and `locate` that say where a model is. Hugging Face's loaders use the same names.
LOCATION_OPTIONS = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "force_download")

_NOT_A_HUB_ID = re.compile(r"^(|\.|\.\.|~|[A-Za-z]:)(/|$)|\\")  # a path's start, or Windows' separator


def location(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in LOCATION_OPTIONS if name in options}


def resolve(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    variant: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | Path | None = None,
    local_files_only: bool = False,
    force_download: bool = False,
    download: bool = True,
    dtype: object = None,
    salvage: bool = False,
) -> Checkpoint:
    """Opens a Hub id, a folder or one safetensors file, plain or packed.

    Only the files that make up the model are downloaded. With `download=False` only configs and headers are, and a
    weight file follows when one of its tensors is read. With `dtype="bfloat16"`, a plain checkpoint's fp16, fp32 and
    fp64 tensors appear as bf16, and `cast_report` tells what that changes. With `salvage`, a packed folder's inventory
    stands in for an index that is lost or damaged.
    """
    folder, file = locate(name, revision, subfolder, token, cache_dir, local_files_only, force_download)
    cast = casting.is_wanted(dtype) or (isinstance(name, Checkpoint) and any(part.is_cast for _, part in name.walk()))
    checkpoint = _Opener(variant, download, cast, salvage).open(folder, file)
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
    force_download: bool = False,
) -> tuple[Folder, str | None]:
    """The folder that `name` means, and the file in it if it names one. Nothing is read."""
    text, revision = hub_name(os.fspath(name), revision)
    path = Path(os.path.expanduser(text))
    parts = text.rstrip("/").split("/")
    file = None
    if text and os.path.isdir(path):
        folder = Folder(path.absolute(), text)
    elif text and os.path.lexists(path):
        folder, file = Folder(path.absolute().parent, str(path.parent)), path.name
    elif not isinstance(name, str) or _NOT_A_HUB_ID.search(text) or any(map(selection.is_weights, parts[:2])):
        raise CheckpointError(f"{text!r} does not exist. Give a model's folder, its Hub id, or a .safetensors file.")
    else:
        from bitfold.checkpoint.hub import Repository, open_repository

        repository = Repository("/".join(parts[:2]), revision, token, cache_dir, force_download)
        folder = open_repository(repository, local_files_only)
        file = parts.pop() if selection.is_weights(parts[-1]) else None
        subfolder = "/".join(filter(None, [*parts[2:], subfolder]))
    if subfolder:
        folder = folder.child(check_name(subfolder.rstrip("/"), "The subfolder argument"))
    return folder, file


def _plain(entry: Entry, file: str, cast: bool) -> TensorInfo:
    info = TensorInfo.of(entry, entry.nbytes, None, file=file)
    return info.as_bf16() if cast and entry.dtype in casting.FLOATS else info


def _shard(folder: Folder, name: str, cast: bool) -> Shard:
    header, path = folder.header(name), folder.root / name
    if manifest.is_packed(header):
        if manifest.EMBEDDED in header.metadata:
            return manifest.embedded(header, name, path)
        # Version 1 kept the manifests in one file, at the model's top.
        if (listed := inventory.read(folder)) and listed.describes(name, header):
            return manifest.parse(listed.weights[name], listed.source, header, name, path)
        if any(entry.dtype == "U8" for entry in header.entries.values()):
            raise CheckpointError(
                f"{path} was packed by Bitfold, but has no manifest, and no {INVENTORY} beside it lists it. "
                f"Download or copy the whole packed folder.{folder.remark}"
            )
    tensors = {tensor: _plain(entry, name, cast) for tensor, entry in header.entries.items()}
    changed = any(info.cast_from for info in tensors.values())
    return Shard(header, header_of(tensors.values(), header.metadata, path) if changed else header, tensors)


def _shards(folder: Folder, chosen: selection.Selection, cast: bool) -> tuple[dict[str, Shard], dict[str, TensorInfo]]:
    shards, tensors = {}, dict[str, TensorInfo]()
    for name in chosen.files:
        shards[name] = _shard(folder, name, cast)
        for tensor, info in shards[name].tensors.items():
            if chosen.places.get(tensor, name) == name:
                tensors.setdefault(tensor, info)
        check_limit(len(tensors), MAX_TENSORS, "tensors", folder.label)
    if lost := chosen.places.keys() - tensors.keys():
        raise CheckpointError(
            f"Tensor {min(lost)} is missing from {folder.root / chosen.places[min(lost)]}, where {chosen.index} puts "
            "it. Fetch both again, from the same revision."
        )
    return shards, tensors


def _check_one_save(checkpoint: Checkpoint) -> None:
    """A save that was cut short leaves some shards of an earlier one."""
    for file, shard in checkpoint.shards.items():
        for name, checksum in shard.elsewhere.items():
            if not ((info := checkpoint.tensors.get(name)) and info.xxh3 and info.xxh3 == checksum):
                fault = f"is another save's, in {info.file}" if info else "is missing"
                raise DamagedError(
                    f"Tensor {name}, which was saved with {checkpoint.folder / file}, {fault}. "
                    "Save, download or copy the model again."
                )


def _inventory(folder: Folder, shards: dict[str, Shard]) -> Inventory | None:
    """None unless it was written with these very weights. `verify` reports one that is damaged."""
    with suppress(BitfoldError):
        listed = inventory.read(folder)
        if listed and all(listed.describes(name, shard.header) for name, shard in shards.items()):
            return listed
    return None


@dataclass(frozen=True)
class _Opener:
    variant: str | None
    download: bool
    cast: bool
    salvage: bool = False

    def open(self, folder: Folder, file: str | None) -> Checkpoint:
        if file and not folder.has(file):
            raise CheckpointError(f"{folder.label} has no file {file}. Check the spelling.{folder.remark}")
        file = None if file == INVENTORY else file
        if self.variant and not file:
            places = [folder, *map(folder.child, selection.subfolders(folder))]
            if not any(selection.usual(place, self.variant) for place in places):
                raise CheckpointError(
                    f"{folder.label} has no weights of the variant {self.variant!r}. Leave the variant out."
                )
        return self.model(folder, selection.named(folder, file) if file else self._choose(folder), file)

    def model(
        self, folder: Folder, chosen: selection.Selection, file: str | None = None, nested: bool = False
    ) -> Checkpoint:
        # A file with no config beside it stands alone: its neighbours are unrelated.
        alone = file and not folder.has(CONFIG)
        files = [] if alone else [name for name in contents.companions(folder) if name not in chosen.files]
        files += [chosen.index] if chosen.index else []
        components = {}
        for name in [] if file or nested else self._subfolders(folder):
            if selection.has_weights(child := folder.child(name)) or child.has(INVENTORY):
                components[name] = self.model(child, self._choose(child), nested=True)
            else:
                files += [f"{name}/{entry}" for entry in contents.companions(child)]
        if not chosen.files and not components:
            raise selection.no_weights(folder)
        if self.download:
            folder.fetch([*chosen.files, *contents.needed(files)])
        shards, tensors = _shards(folder, chosen, self.cast)
        packed = any(shard.packed for shard in shards.values()) or any(part.packed for part in components.values())
        listed = _inventory(folder, shards) if packed and not alone else None
        files = list(dict.fromkeys([*(listed.files if listed else ()), *files]))
        folder.watch([*chosen.files, *files])
        kept = [*chosen.files, *files, *(f"{name}/" for name in components), *[INVENTORY] * bool(listed)]
        others = [] if alone else list(contents.others(folder, kept))
        checkpoint = Checkpoint(folder, files, shards, tensors, others, components, listed, file)
        if not file:
            _check_one_save(checkpoint)
        return checkpoint

    def _subfolders(self, folder: Folder) -> list[str]:
        if not (self.salvage and (listed := _inventory(folder, {}))):
            return selection.subfolders(folder)
        with suppress(CheckpointError):
            return list(dict.fromkeys([*selection.subfolders(folder), *listed.components]))
        return listed.components

    def _choose(self, folder: Folder) -> selection.Selection:
        listed = _inventory(folder, {}) if self.salvage else None
        if not (
            listed and all(folder.has(name) and listed.describes(name, folder.header(name)) for name in listed.weights)
        ):
            return self._choose_as_a_host(folder)
        with suppress(CheckpointError):
            if not {*(chosen := self._choose_as_a_host(folder)).files} < listed.weights.keys():
                return chosen
        return selection.Selection(list(listed.weights))

    def _choose_as_a_host(self, folder: Folder) -> selection.Selection:
        try:
            config = read_config(folder)
        except CheckpointError:  # which is raised again when the config is needed, and must not lock the weights in
            config = None
        index = read_json(folder.path(selection.PIPELINE_INDEX)) if folder.has(selection.PIPELINE_INDEX) else None
        # Weight files at a pipeline's top are for other programs, unless one of its parts lives there.
        if index is not None and not selection.part_at_top(index, config, selection.subfolders(folder)):
            return selection.Selection([])
        if found := selection.choose(folder, self.variant, (config or {}).get("transformers_weights")):
            return found
        raise selection.no_weights(folder)


def with_files(checkpoint: Checkpoint, paths: list[str]) -> Checkpoint:
    """The checkpoint as a host reads it, which chose these weight files."""
    if {*map(os.path.abspath, paths)} == {os.path.abspath(checkpoint.folder / name) for name in checkpoint.shards}:
        return checkpoint
    root = Path(os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths]))
    chosen = selection.Selection([Path(os.path.relpath(path, root)).as_posix() for path in paths])
    return _Opener(None, True, checkpoint.is_cast).model(Folder(root, checkpoint.name), chosen, nested=True)


def holds_packs(name: str | os.PathLike[str], variant: str | None = None, **where: Any) -> bool:
    """Whether the weights that `name` means are packed, going by a header that is on this machine already."""
    with suppress(BitfoldError, OSError):
        where["local_files_only"] = True
        folder, file = locate(name, **where)
        chosen = selection.named(folder, file) if file else selection.choose(folder, variant, None)
        return any(manifest.is_packed(folder.header(each)) for each in (chosen.files[:1] if chosen else ()))
    return False


def check_opens(staged: Path, out: Path) -> Checkpoint:
    """Opens output as a reader will, before it is published as `out`."""
    try:
        checkpoint = resolve(staged)
        for _, part in checkpoint.walk():
            part.config  # noqa: B018 (parses it)
            inventory.read(part.location)
    except BitfoldError as error:
        # The reader's remedies are for files that came from elsewhere.
        cause = str(error).replace(str(staged), str(out)).rsplit(". ", 1)[0]
        raise CheckpointError(f"{out} was not written, because Bitfold could not have opened it. {cause}.") from None
    return checkpoint
