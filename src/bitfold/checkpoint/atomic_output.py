"""Output that appears whole or not at all, and replaces nothing."""

import errno
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from bitfold.checkpoint.files import CheckpointError
from bitfold.checkpoint.guard import CONFIG
from bitfold.checkpoint.inventory import INVENTORY
from bitfold.errors import BitfoldError

_PARTIAL = ".bitfold-partial"
_WORK, _LOCK, _JOURNAL = "out", "lock", "moves.json"  # what a staging folder holds
_LONGEST_STEM = 100  # in bytes; some file systems allow only 143 in a name


def _taken(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} already exists, and Bitfold replaces nothing. Choose another path, or remove it.")


def _identity(path: Path) -> list[int]:
    """What a rename keeps, and a user's own file under the same name would not have."""
    status = path.lstat()
    return [status.st_ino] if path.is_dir() else [status.st_ino, status.st_size, status.st_mtime_ns]


def _half_moved(stage: Path) -> list[Path]:
    """What a run had moved into the folder around `stage` when it was stopped, unless that was everything."""
    with suppress(OSError, ValueError):
        if not stage.is_symlink() and any((stage / _WORK).iterdir()):
            journal = json.loads((stage / _JOURNAL).read_bytes())
            return [path for path in stage.parent.iterdir() if journal.get(path.name) == _identity(path)]
    return []


def check_free(out: Path, beside_others: bool = False, *, for_file: bool = False) -> None:
    """Refuses a path that is in use. An empty folder is not, and with `beside_others` nor is one without a model."""
    if out.is_symlink():
        raise CheckpointError(f"{out} is a symbolic link, and Bitfold does not write through one. Give a real path.")
    if os.path.lexists(out):
        if for_file or not out.is_dir():
            raise _taken(out)
        ours = {_PARTIAL, *(path.name for path in _half_moved(out / _PARTIAL))}
        for name in set(os.listdir(out)) - ours - {"lost+found"}:
            if not beside_others or name == INVENTORY or ".safetensors" in name:
                raise _taken(out)


def _stage_beside(out: Path) -> Path:
    stem = os.fsencode(out.name)
    return out.with_name(f".{out.name if len(stem) <= _LONGEST_STEM else hashlib.sha256(stem).hexdigest()}{_PARTIAL}")


def _clear(stage: Path) -> None:
    """Undoes any moves that were not finished, and empties the staging folder."""
    for path in _half_moved(stage):
        path.rename(stage / _WORK / path.name)
    (stage / _JOURNAL).unlink(missing_ok=True)
    shutil.rmtree(stage / _WORK, ignore_errors=True)


@contextmanager
def _locked(stage: Path, out: Path) -> Iterator[None]:
    """Holds the staging folder, emptied of what a killed run left."""
    if stage.is_symlink():
        stage.unlink()
    stage.mkdir(exist_ok=True)
    try:
        lock = FileLock(stage / _LOCK, blocking=False).acquire()
    except (Timeout, FileNotFoundError):  # the second if its holder has just removed the folder
        raise CheckpointError(f"Another process is writing {out}. Wait for it, or choose another path.") from None
    try:
        _clear(stage)
        yield
    finally:
        with suppress(OSError), lock:
            _clear(stage)
            (stage / _LOCK).unlink()  # which Windows refuses, and does itself on release
        with suppress(OSError):
            stage.rmdir()


def sync(path: Path) -> None:
    """Waits until a file or folder is on the disk."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _move_in(work: Path, out: Path) -> None:
    """Renames the files into a folder that stays. A journal lets `_clear` take that back, even after a kill."""
    names = sorted(os.listdir(work), key=lambda name: (name == CONFIG, name))  # loaders start from the config
    if taken := [name for name in names if os.path.lexists(out / name)]:
        raise _taken(out / min(taken))
    journal = work.with_name(_JOURNAL)
    journal.write_text(json.dumps({name: _identity(work / name) for name in names}))
    sync(journal)
    sync(journal.parent)
    for name in names:
        (work / name).rename(out / name)


def _publish(work: Path, out: Path, inside: bool, for_file: bool) -> None:
    for path in [*work.rglob("*"), work]:
        sync(path)
    if for_file:
        check_free(out, for_file=True)
        (work / out.name).rename(out)
    elif inside:
        _move_in(work, out)
    else:
        if out.is_dir():
            shutil.copymode(out, work)
        try:
            if sys.platform == "win32" and out.is_dir():
                out.rmdir()
            work.rename(out)  # replaces an empty folder, and nothing else
        except OSError:
            check_free(out)
            raise
    sync(out if inside else out.parent)


def _irreplaceable(folder: Path) -> bool:
    """Whether a rename onto this folder would fail, or pull it from under the user's shell."""
    if os.path.ismount(folder) or folder.samefile(".") or any(folder.iterdir()):
        return True
    return not os.access(folder.parent, os.W_OK)


@contextmanager
def staged(out: Path, least_bytes: int = 0, *, beside_others: bool = False, for_file: bool = False) -> Iterator[Path]:
    """Gives an empty folder to fill or, `for_file`, the path of a file to make. It becomes `out` as the block ends."""
    created: list[Path] = []
    try:
        check_free(out, beside_others, for_file=for_file)
        out = out.parent.resolve() / out.name if out.name not in ("", "..") else out.resolve()
        created = [parent for parent in out.parents if not parent.exists()]
        out.parent.mkdir(parents=True, exist_ok=True)
        inside = out.is_dir() and _irreplaceable(out)
        stage = out / _PARTIAL if inside else _stage_beside(out)
        with _locked(stage, out):
            if (free := shutil.disk_usage(stage).free) < least_bytes:
                raise CheckpointError(
                    f"{out} needs at least {least_bytes / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB free. "
                    "Make room and run again."
                )
            work = stage / _WORK
            work.mkdir()
            yield work / out.name if for_file else work
            inside |= beside_others and out.is_dir()  # others may have made it meanwhile
            _publish(work, out, inside, for_file)
    except BaseException as error:
        for parent in created:
            with suppress(OSError):
                parent.rmdir()
        if isinstance(error, OSError) and error.strerror and not isinstance(error, BitfoldError):
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "Make room and run again" if full else "Choose a path that you can write to"
            raise CheckpointError(f"Cannot write {out}: {error.strerror}. Nothing was changed. {remedy}.") from error
        raise
