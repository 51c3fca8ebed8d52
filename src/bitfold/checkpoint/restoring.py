"""Giving back the files other than weights. None of them may lock the weights in, so faults are only told."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bitfold.checkpoint.files import CheckpointError, copy_file, hash_file, read_json, write_json
from bitfold.checkpoint.guard import CONFIG, SOURCE_CONFIG
from bitfold.checkpoint.model import Checkpoint

CARD, SOURCE_CARD = "README.md", "README.source.md"


def originals(part: Checkpoint) -> dict[str, str]:
    """The source's files that Bitfold has rewritten, and where it put each as it was."""
    listed = part.inventory.files if part.inventory else {}
    found = {CONFIG: SOURCE_CONFIG} if SOURCE_CONFIG in listed else {}
    if CARD in listed and SOURCE_CARD in part.files and SOURCE_CARD not in listed:
        found[CARD] = SOURCE_CARD
    return found


def _copy(part: Checkpoint, name: str, target: Path, expected: str | None) -> list[str]:
    path = part.path(name)
    try:
        copy_file(path, target)
    except CheckpointError as error:
        return [f"{error} It was left out."]
    # A file that was added after packing has no hash, and passes unless it is a link out of the Hub's cache.
    foreign = path.is_symlink() and "blobs" not in path.resolve().parts[-3:-1]
    if not (expected or foreign) or hash_file(target) == expected:
        return []
    if foreign:  # It could lead to any of the user's files.
        target.unlink()
    outcome = "being a link, it was left out" if foreign else f"the output's {target.name} is what it holds now"
    return [f"{path} has changed since it was packed; {outcome}."]


def _restore_config(part: Checkpoint, target: Path, expected: str | None) -> list[str]:
    """The folder's config is given back, less its guards, unless the source's own is at `target` already."""
    path = part.path(CONFIG)
    with suppress(CheckpointError):
        if target.exists() and not part.has_changed(CONFIG):
            return []
        if not (target.exists() or read_json(path) == part.config or (path.is_symlink() and part.has_changed(CONFIG))):
            write_json(target, part.config or {})
            return [f"{CONFIG} was made from {path}, less its guards."] if expected else []
    if target.exists():
        return [f"{path} has changed since it was packed, or is missing; the output has the source's."]
    return _copy(part, CONFIG, target, expected)


def restore_files(part: Checkpoint, folder: Path) -> Iterator[str]:
    """Copies config, tokenizer and the like into `folder`, and yields warnings."""
    hashes, rewritten = part.inventory.files if part.inventory else {}, originals(part)
    names = {kept: name for name, kept in rewritten.items()}
    folder.mkdir(parents=True, exist_ok=True)
    for name in part.files:
        if name not in (CONFIG, *rewritten):
            restored = names.get(name, name)
            yield from _copy(part, name, folder / restored, hashes.get(name, hashes.get(restored)))
    if CONFIG in part.files:
        yield from _restore_config(part, folder / CONFIG, hashes.get(CONFIG))
