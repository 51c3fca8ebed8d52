"""Giving back the files other than weights. None of them may lock the weights in, so faults are only told."""

from contextlib import suppress
from pathlib import Path

from bitfold.checkpoint.files import CheckpointError, hash_file, read_json, write_json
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
        digest = hash_file(path, copy_to=target)
    except CheckpointError as error:
        target.unlink(missing_ok=True)
        return [f"{error} It was left out."]
    # A file that was added after packing has no hash, and passes unless it is a link out of the Hub's cache.
    foreign = path.is_symlink() and "blobs" not in path.resolve().parts[-3:-1]
    if digest == expected or not (expected or foreign):
        return []
    if foreign:  # It could lead to any of the user's files.
        target.unlink()
    outcome = "being a link, it was left out" if foreign else f"the output's {target.name} is what it holds now"
    return [f"{path} has changed since it was packed; {outcome}."]


def _check_config(part: Checkpoint, folder: Path, expected: str | None) -> list[str]:
    """The guarded config is not given back, unless the source's own is lost."""
    path = part.path(CONFIG)
    with suppress(CheckpointError):
        if (folder / CONFIG).exists():
            if hash_file(path) == expected:
                return []
        elif part.config is not None and not (path.is_symlink() and hash_file(path) != expected):
            write_json(folder / CONFIG, part.config)
            return [f"{CONFIG} was made from {path}, less its guards."]
    outcome = "the source's" if (folder / CONFIG).exists() else "none"
    return [f"{path} has changed since it was packed, or is missing; the output has {outcome}."]


def _is_guarded(part: Checkpoint) -> bool:
    with suppress(CheckpointError):
        return bool(read_json(part.path(CONFIG)) != part.config)
    return False


def restore_files(part: Checkpoint, folder: Path) -> list[str]:
    """Copies config, tokenizer and the like into `folder`, and returns warnings."""
    hashes, rewritten = part.inventory.files if part.inventory else {}, originals(part)
    names = {kept: name for name, kept in rewritten.items()}
    warnings = []
    for name in part.files:
        if name == CONFIG and name not in rewritten and _is_guarded(part):  # as a host saves it
            folder.mkdir(parents=True, exist_ok=True)
            write_json(folder / CONFIG, part.config or {})
        elif name not in rewritten:
            restored = names.get(name, name)
            warnings += _copy(part, name, folder / restored, hashes.get(name, hashes.get(restored)))
    return warnings + (_check_config(part, folder, hashes.get(CONFIG)) if CONFIG in rewritten else [])
