"""Turning a plain checkpoint into a packed folder or file, and back."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bitfold.checkpoint import inventory
from bitfold.checkpoint.atomic_output import staged
from bitfold.checkpoint.file_writer import Copy, FileWriter, write_data
from bitfold.checkpoint.files import CheckpointError, copy_file, read_json, write_json
from bitfold.checkpoint.finding import check_opens
from bitfold.checkpoint.guard import CONFIG, SOURCE_CONFIG, guarded
from bitfold.checkpoint.model import Checkpoint
from bitfold.checkpoint.restoring import restore_files
from bitfold.checkpoint.selection import is_weights
from bitfold.formats import choose_layout

# Told the bytes of source weights that have just been dealt with.
Progress = Callable[[int], None]


def no_progress(count: int) -> None:
    pass


def source_bytes(checkpoint: Checkpoint) -> int:
    """The total that a `Progress` is told of."""
    return sum(shard.source.data_bytes for _, part in checkpoint.walk() for shard in part.shards.values())


def is_one_file(out: Path) -> bool:
    return out.suffix.lower() == ".safetensors"


def left_out(checkpoint: Checkpoint, out: Path | None = None, hidden: bool = False) -> list[str]:
    """What a copy of the checkpoint at `out` leaves behind: the visible entries, or the hidden."""
    alone = bool(out and is_one_file(out))
    names = (prefix + name for prefix, part in checkpoint.walk() for name in part.others + part.files * alone)
    return sorted(name for name in names if Path(name).name.startswith(".") == hidden)


def _check_target(checkpoint: Checkpoint, out: Path) -> None:
    if not checkpoint.single and out.resolve().is_relative_to(checkpoint.folder.resolve()):
        raise CheckpointError(f"{out} lies inside {checkpoint.name}, which is never changed. Choose a path outside it.")
    if is_one_file(out) and (len(checkpoint.shards) != 1 or checkpoint.components):
        raise CheckpointError(f"{checkpoint.name} holds several weight files, so {out} cannot. Give a folder.")


def require_packable(source: Checkpoint) -> None:
    if source.packed:
        raise CheckpointError(f"{source.name} is already packed. To change its layout, run `bitfold unpack` first.")
    if any(part.is_cast for _, part in source.walk()):
        source.require_unquantised()
    source.require_bf16()


def _origin(source: Checkpoint, finished: bool = True) -> dict[str, Any]:
    """What the manifest tells of the source. Until it is `finished`, a cast counts as having changed every value."""
    origin: dict[str, Any] = {**source.origin()}
    if cast := [info for info in source.all_tensors.values() if info.cast_from]:
        values = sum(math.prod(info.shape) for info in cast)
        report = source.cast_report() if finished else None
        origin["cast"] = {"values": values, "changed_values": sum(report.changed.values()) if report else values}
    return origin


def _copy_file(part: Checkpoint, name: str, target: Path) -> None:
    """Copies a file other than weights. After a cast, config and index describe the new weights."""
    path = part.path(name)
    if part.is_cast and name == CONFIG:
        write_json(target, part.config or {})
    elif part.is_cast and is_weights(name) and name.endswith(".json"):
        index, total = read_json(path), sum(info.nbytes for info in part.tensors.values())
        metadata = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
        write_json(target, index | {"metadata": metadata | {"total_size": total}})
    else:
        copy_file(path, target)


def _write_weights(source: Checkpoint, path_of: Callable[[str], Path], layout: str, advance: Progress) -> list[Copy]:
    origin, kept, copies = _origin(source, finished=False), source.read_by_the_host(), []
    for prefix, part in source.walk():
        for name, shard in part.shards.items():
            unpacked = {each for each in shard.tensors if prefix + each in kept}
            copies.append(Copy(part, shard, FileWriter(path_of(prefix + name), shard.source, origin), unpacked))
    write_data(copies, layout, advance)
    origin = _origin(source)
    for copy in copies:
        copy.writer.finish(origin)
    return copies


def _pack_folder(source: Checkpoint, work: Path, layout: str, advance: Progress) -> None:
    for prefix, part in source.walk():
        (work / prefix).mkdir(exist_ok=True)
        for name in part.files:
            _copy_file(part, name, work / prefix / name)
    copies = _write_weights(source, work.joinpath, layout, advance)
    with_packs = {copy.source for copy in copies if any(info.layout for info in copy.writer.tensors.values())}
    for prefix, part in source.walk():
        folder, files = work / prefix, list(part.files)
        if part in with_packs and part.config is not None:
            (folder / CONFIG).rename(folder / SOURCE_CONFIG)
            write_json(folder / CONFIG, guarded(part.config))
            files.append(SOURCE_CONFIG)
        inventory.write(folder, {} if prefix else _origin(source), part.shards, files, list(part.components))


def pack(source: Checkpoint, out: Path, layout: str = "compact", advance: Progress = no_progress) -> list[str]:
    """Writes `source` to the new folder `out`, checking that each pack decodes to its tensor. Returns warnings.

    If `out` ends in .safetensors it is one file.
    """
    layout = choose_layout(layout)
    require_packable(source)
    _check_target(source, out)
    with staged(out, least_bytes=source_bytes(source) // 2, for_file=is_one_file(out)) as work:
        warnings = [] if source.single and not source.files else source.location.require_whole()
        source.check_published(side_files=True)
        if is_one_file(out):
            _write_weights(source, lambda _: work, layout, advance)
        else:
            _pack_folder(source, work, layout, advance)
        check_opens(work, out)
        source.confirm_complete()
    return warnings


def require_packed(checkpoint: Checkpoint) -> None:
    if not checkpoint.packed:
        raise CheckpointError(
            f"{checkpoint.name} is not packed: its weights have no manifest. `bitfold pack` packs it."
        )


def unpack(packed: Checkpoint, out: Path, advance: Progress = no_progress) -> list[str]:
    """Writes the source's files to the new folder `out`, and returns warnings about files other than weights.

    If `out` ends in .safetensors and there is one weight file, `out` is that file.
    """
    require_packed(packed)
    _check_target(packed, out)
    warnings: list[str] = []
    with staged(out, least_bytes=source_bytes(packed), for_file=is_one_file(out)) as work:
        packed.download()
        for prefix, part in packed.walk():
            warnings += [] if is_one_file(out) else restore_files(part, work / prefix)
            for name, shard in part.shards.items():
                path = work if is_one_file(out) else work / prefix / name
                path.parent.mkdir(parents=True, exist_ok=True)
                with open(path, "xb") as file:
                    file.write(shard.source.to_bytes())
                    for tensor in shard.source.entries:
                        for piece in part.source_slices(shard.tensors[tensor]):
                            file.write(piece.data)
                            advance(len(piece))
    return warnings
