"""A folder of checkpoint files on this machine."""

import os
from collections.abc import Collection
from pathlib import Path

from bitfold.checkpoint.files import CheckpointError
from bitfold.checkpoint.header import Header, read_header


class Folder:
    """Names are relative, with "/" between their parts. A Hub repository is a subclass that downloads on demand."""

    def __init__(self, root: Path, label: str, remark: str = "") -> None:
        self.root = root
        self.label = label
        self.remark = remark  # added to the message about anything missing

    def _label_of(self, name: str) -> str:
        return f"{self.label.rstrip('/')}/{name}"

    def child(self, name: str) -> "Folder":
        return Folder(self.root / name, self._label_of(name), self.remark)

    def listing(self) -> list[str]:
        """What the folder itself holds, but for hidden entries. A subfolder's name ends with "/"."""
        try:
            with os.scandir(self.root) as entries:
                return sorted(entry.name + "/" * entry.is_dir() for entry in entries if not entry.name.startswith("."))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.root}: {error.strerror}.") from error

    def has(self, name: str) -> bool:
        return os.path.lexists(self.root / name)

    def fetch(self, names: Collection[str]) -> None:
        """Makes sure that these files are under `root`."""

    def path(self, name: str) -> Path:
        self.fetch([name])
        return self.root / name

    def header(self, name: str) -> Header:
        return read_header(self.root / name)
