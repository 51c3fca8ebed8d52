"""Turning a plain checkpoint into a packed folder, and back, one tensor at a time."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from bitfold.checkpoint import codec
from bitfold.checkpoint.files import CheckpointError, hash_file, write_json
from bitfold.checkpoint.guard import CONFIG, SOURCE_CONFIG, guarded
from bitfold.checkpoint.header import Entry, header_text
from bitfold.checkpoint.manifest import FILE_METADATA, MANIFEST, Manifest, Record, WeightFile
from bitfold.checkpoint.model import Checkpoint, Shard
from bitfold.checkpoint.staging import staged

# Told the bytes of source weights that have just been dealt with.
Progress = Callable[[int], None]


def no_progress(count: int) -> None:
    pass


def source_bytes(checkpoint: Checkpoint) -> int:
    """The total that a `Progress` is told of."""
    return sum(shard.source.data_bytes for _, part in checkpoint.walk() for shard in part.shards.values())


def stored_entry(source: Entry, record: Record) -> Entry:
    return Entry(source.name, "U8", (record.stored_bytes,), record.stored_bytes) if record.layout else source


def finish_folder(folder: Path, manifest: Manifest, config: dict[str, Any] | None) -> None:
    """Guards the config, if anything is packed, and writes the manifest."""
    packed = any(record.layout for file in manifest.weights.values() for record in file.records.values())
    if config is not None and packed:
        (folder / CONFIG).rename(folder / SOURCE_CONFIG)
        write_json(folder / CONFIG, guarded(config))
        manifest.files[SOURCE_CONFIG] = manifest.files[CONFIG]
        manifest.files[CONFIG] = hash_file(folder / CONFIG)
    manifest.write(folder)


def _pack_shard(source: Checkpoint, shard: Shard, path: Path, layout: str, advance: Progress) -> WeightFile:
    entries = shard.source.entries.values()
    # The header comes first but depends on the packs' sizes, so it gets the room that the longest one could need.
    longest = (replace(entry, shape=(*entry.shape, entry.nbytes), nbytes=0) for entry in entries)
    room = len(header_text(longest, FILE_METADATA)) + 2 * len(str(shard.source.data_bytes)) * len(entries)
    room += -(8 + room) % 64
    records: dict[str, Record] = {}
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb") as file:

        def write(entry: Entry, packs_only: bool) -> None:
            stored, record = codec.encode(entry, source.stored(shard.tensors[entry.name]), layout)
            if record.layout or not packs_only:
                file.write(stored.data)
                records[entry.name] = record
                advance(entry.nbytes)

        file.seek(8 + room)
        # Packs go first and the rest by falling element size, which keeps every tensor aligned.
        for entry in entries:
            if not codec.reason_to_keep(entry):
                write(entry, packs_only=True)
        for entry in sorted(entries, key=lambda entry: -entry.element_bytes):
            if entry.name not in records:
                write(entry, packs_only=False)
        stored = (stored_entry(shard.source.entries[name], record) for name, record in records.items())
        file.seek(0)
        file.write(room.to_bytes(8, "little") + header_text(stored, FILE_METADATA).ljust(room).encode())
    return WeightFile(shard.source, records, shard.shadowed)


def _check_outside(checkpoint: Checkpoint, out: Path) -> None:
    if not checkpoint.single and out.resolve().is_relative_to(checkpoint.folder.resolve()):
        raise CheckpointError(f"{out} lies inside {checkpoint.name}, which is never changed. Choose a path outside it.")


def require_packable(source: Checkpoint) -> None:
    if any(part.packed for _, part in source.walk()):
        raise CheckpointError(f"{source.name} is already packed. To change its layout, run `bitfold unpack` first.")
    source.require_bf16()


def pack(source: Checkpoint, out: Path, layout: str = "compact", advance: Progress = no_progress) -> None:
    """Writes `source` to the new folder `out`, checking that each pack decodes to its tensor."""
    layout = codec.file_layout(layout)
    require_packable(source)
    _check_outside(source, out)
    with staged(out, least_bytes=source_bytes(source) // 2) as work:
        for prefix, part in source.walk():
            folder = work / prefix
            folder.mkdir(exist_ok=True)
            manifest = Manifest(components=list(part.components))
            for name in part.files:
                manifest.files[name] = hash_file(part.path(name), copy_to=folder / name)
            for name, shard in part.shards.items():
                manifest.weights[name] = _pack_shard(part, shard, folder / name, layout, advance)
            finish_folder(folder, manifest, part.config)


def require_packed(checkpoint: Checkpoint) -> None:
    if not any(part.packed for _, part in checkpoint.walk()):
        raise CheckpointError(f"{checkpoint.name} is not packed: it has no {MANIFEST}. `bitfold pack` makes one.")


def _restore_files(part: Checkpoint, folder: Path) -> list[str]:
    """Copies config and tokenizer files. An edited README must not lock the weights in, so faults are only told."""
    notes = []
    for name in part.files:
        path = part.path(name)
        restored = CONFIG if name == SOURCE_CONFIG else name
        replaced = name == CONFIG and SOURCE_CONFIG in part.files
        if name != SOURCE_CONFIG and not path.exists():
            notes.append(f"{path} is missing" + ("." if replaced else ", so it is missing from the output too."))
            continue
        digest = hash_file(path, copy_to=None if replaced else folder / restored)
        # A file that was added after packing has no hash, and passes unless it is a link out of the Hub's cache.
        foreign = path.is_symlink() and path.resolve().parent.name != "blobs"
        if part.manifest and digest != part.manifest.files.get(name, None if foreign else digest):
            outcome = "the output has the source's" if replaced else "it was copied as it is now"
            if foreign and not replaced:  # It could lead to any of the user's files.
                (folder / restored).unlink()
                outcome = "being a link, it was left out"
            notes.append(f"{path} has changed since it was packed; {outcome}.")
    return notes


def unpack(packed: Checkpoint, out: Path, advance: Progress = no_progress) -> list[str]:
    """Writes the source's files to the new folder `out`, and returns warnings about files other than weights.

    If `out` ends in .safetensors and there is one weight file, `out` is that file.
    """
    require_packed(packed)
    _check_outside(packed, out)
    only = None
    if out.suffix == ".safetensors":
        if len(packed.shards) != 1 or packed.components:
            raise CheckpointError(f"{packed.name} holds several weight files, so {out} cannot. Give a folder.")
        (only,) = packed.shards
    notes = []
    with staged(out, least_bytes=source_bytes(packed), only=only) as work:
        for prefix, part in packed.walk():
            notes += [] if only else _restore_files(part, work / prefix)
            for name, shard in part.shards.items():
                path = work / prefix / name
                path.parent.mkdir(parents=True, exist_ok=True)
                with open(path, "xb") as file:
                    file.write(shard.source.to_bytes())
                    for info in shard.tensors.values():
                        for piece in part.source_slices(info):
                            file.write(piece.data)
                            advance(len(piece))
    return notes
