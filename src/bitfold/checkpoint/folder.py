"""A folder of checkpoint files on this machine, which must stay as it was first seen."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from bitfold.checkpoint.files import Bytes, CheckpointError, open_file
from bitfold.checkpoint.header import Header, read_header
from bitfold.checkpoint.threads import THREADS

_Stamp = tuple[int, ...]
SNAPSHOT = re.compile(r"(?P<cache>.*)/models--(?P<repo>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})(?:/(?P<inside>.+))?")


def _stamp(status: os.stat_result) -> _Stamp:
    # Copying tools put the time of modification back, but cannot set ctime. On Windows that is the time of creation.
    return status.st_ino, status.st_size, status.st_mtime_ns, 0 if os.name == "nt" else status.st_ctime_ns


def _changed(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} changed while it was being read. Wait until nothing writes to it, and run again.")


@dataclass(eq=False, repr=False)
class Folder:
    """Names are relative, with "/" between their parts. A Hub repository is a subclass that downloads on demand."""

    root: Path
    label: str
    _stamps: dict[str, _Stamp] = field(default_factory=dict, init=False)
    remark = ""  # added to the message about anything missing

    def child(self, name: str) -> Self:
        return replace(self, root=self.root / name, label=f"{self.label.rstrip('/')}/{name}")

    def listing(self, hidden: bool = False) -> list[str]:
        """What the folder itself holds. A subfolder's name ends with "/"."""
        return sorted(name for name in self._entries() if hidden or not name.startswith("."))

    def _entries(self) -> Iterable[str]:
        try:
            with os.scandir(self.root) as entries:
                return [entry.name + "/" * os.path.isdir(entry) for entry in entries]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.root}: {error.strerror}.") from error

    def has(self, name: str) -> bool:
        return os.path.lexists(self.root / name)

    def origin(self) -> dict[str, str]:
        """How a manifest names this folder as its source. A local one's name is its owner's business."""
        if cached := SNAPSHOT.fullmatch(Path(os.path.abspath(self.root)).as_posix()):
            repository = cached["repo"].replace("--", "/")
            name = "/".join(filter(None, [repository, cached["inside"]]))
            return {"name": name, "repository": repository, "revision": cached["commit"]}
        return {}

    def require_whole(self) -> list[str]:
        """Refuses a folder that may lack some of the model's files, or warns if the user asked for just that."""
        return []

    def fetch(self, names: Collection[str]) -> None:
        """Makes sure that these files are under `root`."""

    def path(self, name: str) -> Path:
        self.fetch([name])
        self.watch([name])
        return self.root / name

    def header(self, name: str) -> Header:
        return read_header(self.path(name))

    def watch(self, names: Iterable[str]) -> None:
        """Notes which version of each file is here, the first time that it is."""
        for name in names:
            with suppress(OSError):
                self._stamps.setdefault(name, _stamp(os.stat(self.root / name)))

    def confirm_unchanged(self, names: Iterable[str]) -> None:
        for name in filter(self._stamps.__contains__, names):
            with suppress(OSError):
                if _stamp(os.stat(self.root / name)) == self._stamps[name]:
                    continue
            raise _changed(self.root / name)

    def read(self, name: str, offset: int, pieces: Iterable[Bytes]) -> Iterator[Bytes]:
        """Fills each piece in turn from a file. After the last, it raises unless that is the version first seen."""
        with open_file(self.root / name) as (file, _):
            file.seek(offset)
            for piece in pieces:
                if file.readinto(piece.data) < len(piece):  # Its header had matched its size.
                    raise _changed(self.root / name)
                yield piece
        self.confirm_unchanged([name])

    def _published_hash(self, name: str) -> str | None:
        """The Hub's cache links each file to a blob that is named after the Hub's hash of it."""
        path = self.root / name
        blob = path.readlink() if path.is_symlink() else Path()
        return (
            blob.name if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", blob.name) else None
        )

    def _is_as_published(self, name: str) -> bool:
        if (published := self._published_hash(name)) is None:
            return True
        # Large files have a SHA-256. The others have Git's hash, or from some mirrors a bare SHA-1.
        with open_file(self.root / name) as (file, size):
            kinds = [hashlib.sha256()] if len(published) == 64 else [hashlib.sha1(b"blob %d\0" % size), hashlib.sha1()]
            for digest in kinds:
                file.seek(0)
                if hashlib.file_digest(file, digest.copy).hexdigest() == published:
                    return True
        return False

    def check_published(self, names: list[str]) -> None:
        """Compares files that came from the Hub with its hashes."""
        self.fetch(names)
        self.watch(names)
        with ThreadPoolExecutor(THREADS) as pool:
            for name, sound in zip(names, pool.map(self._is_as_published, names), strict=True):
                if not sound:
                    raise CheckpointError(
                        f"{self.root / name} does not have the Hub's hash: it was damaged or edited in the cache. "
                        "Fetch it with `hf download --force-download` or, to keep an edit, give a copy of the folder."
                    )
