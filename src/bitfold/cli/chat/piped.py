"""Reads a prompt, or a chat's lines, from a pipe or a file."""

import io
import sys
from collections.abc import Iterator
from typing import Any

from bitfold.errors import ArgumentError
from bitfold.text import decode, size

_MOST_BYTES = 64 << 20
_NEWLINES = (b"\n", b"\n\0", b"\n\0\0\0")  # in UTF-8, UTF-16 and UTF-32


def whole() -> str:
    return _text(sys.stdin.buffer.read(_MOST_BYTES + 1))


def lines() -> Iterator[str]:
    """Takes what has arrived once it ends a line, since the writer may be waiting for the answer."""
    stream: Any = sys.stdin.buffer
    data = bytearray()
    while chunk := stream.read1(_MOST_BYTES + 1):
        data += chunk
        if data.endswith(_NEWLINES) or len(data) > _MOST_BYTES:
            yield from io.StringIO(_text(bytes(data)))
            data.clear()
    yield from io.StringIO(_text(bytes(data)))


def _text(data: bytes) -> str:
    if len(data) > _MOST_BYTES:
        raise ArgumentError(f"The input has over {size(_MOST_BYTES)}, more than any model's context. Shorten it.")
    text = decode(data)
    if text is None or "\0" in text:
        raise ArgumentError("The input is not text in a known encoding. Save it as UTF-8, or give an image to --image.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
