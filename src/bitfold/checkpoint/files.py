"""Opening untrusted files: the limits, and the faults that any kind of file can have."""

import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitfold.errors import BitfoldError

Bytes = NDArray[np.uint8]

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
MAX_JSON_BYTES = 256 << 20
MAX_TENSORS = 1_000_000
MAX_FILES = 10_000
MAX_DIMENSIONS = 16

CHUNK_BYTES = 1 << 20  # stays in a core's cache between reading and hashing
FETCH_AGAIN = "Download or copy it again."
_LFS_POINTER = b"version https://git-lfs"
# Control codes, bytes that are not Unicode, and what Windows takes for a folder.
_NOT_IN_NAMES = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\\]")
# A drive, a stream, a wildcard, an end that would be dropped, or a device.
_NOT_ON_WINDOWS = re.compile(r'[:<>"|?*]|[. ](/|$)|(^|/)(con(in\$|out\$)?|prn|aux|nul|(com|lpt)\d) *([./]|$)', re.I)


class CheckpointError(BitfoldError, OSError):
    """A checkpoint cannot be found, read or written."""


def check_limit(count: int, limit: int, what: str, where: object) -> None:
    if count > limit:
        raise CheckpointError(
            f"{where} has {count:,} {what}, and Bitfold's limit is {limit:,}. If the file is damaged, fetch it again."
        )


def is_plain_name(name: str) -> bool:
    """Whether a name stays inside its folder, and can stand in a manifest."""
    if os.name == "nt" and _NOT_ON_WINDOWS.search(name):
        return False
    return not _NOT_IN_NAMES.search(name) and all(part not in ("", ".", "..") for part in name.split("/"))


def check_name(name: object, where: object) -> str:
    """Returns a file name found in an index or a manifest, if it is a plain one."""
    if not isinstance(name, str) or not is_plain_name(name):
        raise CheckpointError(
            f"{where} names the file {name!r}, which is not a plain path inside its folder. "
            "Correct the name, or get the checkpoint from a source that you trust."
        )
    return name


@contextmanager
def open_file(path: Path) -> Iterator[tuple[BufferedReader, int]]:
    """Opens a regular file that holds real content, and gives its size too."""
    try:
        status = os.stat(path)
        # A pipe or a device would block, or never end.
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a regular file. Put the file itself there.")
        with open(path, "rb") as file:
            if status.st_size < 1024 and file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(
                    f"{path} is a Git LFS pointer, not the file itself. "
                    "Run `git lfs pull` in its repository, or give the model's Hub id instead."
                )
            file.seek(0)
            yield file, status.st_size
    except BitfoldError:
        raise
    except FileNotFoundError as error:
        cause = "a link to a file that does not exist" if path.is_symlink() else "missing"
        raise CheckpointError(f"{path} is {cause}. {FETCH_AGAIN}") from error
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error


def read_bytes(path: Path) -> bytes:
    with open_file(path) as (file, size):
        check_limit(size, MAX_JSON_BYTES, "bytes", path)
        return file.read()


def read_json(path: Path, kind: type = dict) -> Any:
    """Reads a JSON object, or list, in UTF-8, with or without a BOM, or in UTF-16."""
    return parse_json(read_bytes(path), path, kind)


def parse_json(data: str | bytes, path: object, kind: type = dict) -> Any:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}. Correct it, or fetch it again.") from error
    if not isinstance(value, kind):
        raise CheckpointError(f"{path} does not hold the JSON that it should. Correct it, or fetch it again.")
    return value


def has_byte_order_mark(path: Path) -> bool:
    with open_file(path) as (file, _):
        return json.detect_encoding(file.read(4)) != "utf-8"


def write_json(path: Path, value: dict[str, Any], *, ascii_only: bool = True) -> None:
    # The escape for half a surrogate pair is JSON's too.
    with open(path, "x", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        json.dump(value, file, indent=2, ensure_ascii=ascii_only)
        file.write("\n")


def hash_file(path: Path) -> str:
    with open_file(path) as (file, _):
        return hashlib.file_digest(file, "sha256").hexdigest()


def copy_file(path: Path, target: Path) -> None:
    # Reading it alone first keeps a failed read from being taken for a failed write.
    with open_file(path) as (file, _):
        while file.read(CHUNK_BYTES):
            pass
    target.parent.mkdir(parents=True, exist_ok=True)
    target.touch(exist_ok=False)  # on some disks, two names may be one file
    shutil.copyfile(path, target)
