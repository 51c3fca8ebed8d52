"""The text that perplexity is measured on."""

import bz2
import gzip
import lzma
import os
import platform
import re
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

from bitfold.reports.errors import ReportError
from bitfold.text import decode

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# What Finder and Explorer add to an archive.
_LITTER = re.compile(r"(^|/)(__MACOSX/|\._|\.DS_Store$|Thumbs\.db$|desktop\.ini$)", re.IGNORECASE)
# Files that decode as text, and are not the text that was meant.
_NOT_TEXT = {
    "version https://git-lfs": "is a Git LFS pointer. Run `git lfs pull`",
    "%PDF-": "is a PDF. Export it as plain text",
    "{\\rtf": "is rich text. Save it as plain text",
}


def python_reference() -> tuple[str, str]:
    """English prose that every Python has, and its name: the pages behind `help("while")` and the like."""
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise ReportError("This Python has no pydoc_data, the default text. Give a text file with --text.") from error
    return "\n".join(topics[name] for name in sorted(topics)), f"the Python {platform.python_version()} reference"


def read(file: str | os.PathLike[str], most_bytes: int, notes: list[str]) -> str:
    """The start of a text file, which may be compressed or a zip's only file. `notes` is told of a code page."""
    path = Path(os.path.expanduser(file))
    try:
        data = _head(path, most_bytes)
    except FileNotFoundError as error:
        enwik8 = "enwik8" in path.name.lower()
        remedy = "Download https://mattmahoney.net/dc/enwik8.zip and give its path" if enwik8 else "Check the path"
        raise ReportError(f"There is no file {path}. {remedy}.") from error
    except (OSError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError) as error:
        raise ReportError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. Give a text file."
        ) from error

    text = decode(data)
    if text is None or "\0" in text:
        raise ReportError(
            f"{path} holds binary data, or text in an unknown encoding. Extract an archive, or save a document as text "
            "or CSV, in UTF-8."
        )
    if fault := next((fault for start, fault in _NOT_TEXT.items() if text.startswith(start)), None):
        raise ReportError(f"{path} {fault}.")
    if len(text) == len(data) and not text.isascii():
        notes.append(f"{path} is not UTF-8, and was read as Windows-1252.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _head(path: Path, count: int) -> bytes:
    if path.suffix.lower() != ".zip":
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            return _up_to(file, count)
    with zipfile.ZipFile(path) as archive:
        members = [each for each in archive.infolist() if not (each.is_dir() or _LITTER.search(each.filename))]
        if len(members) != 1:
            raise ReportError(f"{path} holds {len(members)} files, not one. Extract the text, and give its path.")
        with archive.open(members[0]) as member:
            return _up_to(member, count)


def _up_to(file: IO[bytes], count: int) -> bytes:
    """At most `count` bytes, cut between characters. `read(count)` would set aside all `count` bytes first."""
    data = bytearray()
    while chunk := file.read(min(count - len(data), 1 << 24)):
        data += chunk
    if len(data) == count:
        # A byte under 128 ends a character in UTF-8, and four bytes end a code unit in UTF-16 and UTF-32.
        del data[next((end for end in range(count - count % 4, 0, -4) if data[end - 1] < 128), count) :]
    return bytes(data)
