"""Output that appears whole or not at all, and never replaces anything."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bitfold.checkpoint.files import CheckpointError
from bitfold.checkpoint.manifest import MANIFEST
from bitfold.errors import BitfoldError

_PARTIAL = ".bitfold-partial"


def _taken(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} already exists, and Bitfold replaces nothing. Choose another path, or remove it.")


def check_free(out: Path, beside_others: bool = False) -> None:
    """Refuses a path that is in use. An empty folder is not, and with `beside_others` nor is one without a model."""
    if out.is_symlink():
        raise CheckpointError(f"{out} is a symbolic link, and Bitfold does not write through one. Give a real path.")
    if os.path.lexists(out):
        if not out.is_dir():
            raise _taken(out)
        for name in set(os.listdir(out)) - {_PARTIAL, "lost+found"}:
            if not beside_others or name == MANIFEST or ".safetensors" in name:
                raise _taken(out)


@contextmanager
def _locked(stage: Path, out: Path) -> Iterator[None]:
    """Holds the staging folder, emptied of what a killed run left. The kernel frees a dead process's lock."""
    busy = CheckpointError(f"Another process is writing {out}. Wait for it, or choose another path.")
    if stage.is_symlink():
        stage.unlink()
    stage.mkdir(exist_ok=True)
    descriptor = os.open(stage, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        except OSError:
            pass  # some network file systems have no locks
        if not os.path.samestat(os.fstat(descriptor), os.lstat(stage)):
            raise busy
        try:
            for leftover in stage.iterdir():
                if leftover.is_dir() and not leftover.is_symlink():
                    shutil.rmtree(leftover)
                else:
                    leftover.unlink()
            yield
        finally:
            shutil.rmtree(stage, ignore_errors=True)
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _move_in(moves: dict[Path, Path]) -> None:
    """Renames each to its new path; on a failure, takes them all back."""
    for new in moves.values():
        if os.path.lexists(new):
            raise _taken(new)
    try:
        for old, new in moves.items():
            old.rename(new)
    except BaseException:
        for old, new in moves.items():
            if not old.exists():
                new.rename(old)
        raise


def _publish(work: Path, out: Path, inside: bool, only: str | None) -> None:
    for path in [*work.rglob("*"), work]:
        _sync(path)
    if only:
        _move_in({work / only: out})
    elif inside:
        # Loaders go by the manifest and the config, so those come last.
        paths = sorted(work.iterdir(), key=lambda path: (path.name == "config.json", path.name == MANIFEST))
        _move_in({path: out / path.name for path in paths})
    else:
        if out.is_dir():
            shutil.copymode(out, work)
        try:
            work.rename(out)  # replaces an empty folder, and nothing else
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise _taken(out) from error
            raise
    _sync(out if inside else out.parent)


def _irreplaceable(folder: Path) -> bool:
    """Whether a rename onto this folder would fail, or pull it from under the user's shell."""
    if os.path.ismount(folder) or folder.samefile(".") or any(folder.iterdir()):
        return True
    return not os.access(folder.parent, os.W_OK)


@contextmanager
def staged(out: Path, least_bytes: int = 0, *, beside_others: bool = False, only: str | None = None) -> Iterator[Path]:
    """Gives an empty folder to fill, which becomes `out` when the block ends. With `only`, that one file does."""
    created: list[Path] = []
    try:
        check_free(out, beside_others)
        out = out.parent.resolve() / out.name if out.name not in ("", "..") else out.resolve()
        created = [parent for parent in out.parents if not parent.exists()]
        out.parent.mkdir(parents=True, exist_ok=True)
        inside = out.is_dir() and _irreplaceable(out)
        stage = out / _PARTIAL if inside else out.with_name(f".{out.name[:56]}{_PARTIAL}")
        with _locked(stage, out):
            if (free := shutil.disk_usage(stage).free) < least_bytes:
                raise CheckpointError(
                    f"{out} needs at least {least_bytes / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB free. "
                    "Make room and run again."
                )
            work = stage / "out"
            work.mkdir()
            yield work
            _publish(work, out, inside, only)
    except BaseException as error:
        for parent in created:
            with suppress(OSError):
                parent.rmdir()
        if isinstance(error, OSError) and error.strerror and not isinstance(error, BitfoldError):
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "Make room and run again" if full else "Choose a path that you can write to"
            raise CheckpointError(f"Cannot write {out}: {error.strerror}. Nothing was changed. {remedy}.") from error
        raise
