"""Text for messages and terminals."""

import re
import textwrap

_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def clean(text: object) -> str:
    """Spells out control codes, so that a file's or a model's words cannot drive the terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text).replace("\r\n", "\n"))


def size(count: float) -> str:
    """Bytes in decimal units, as disks and the Hub count them."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= scale:
            return f"{count / scale:.{2 if scale >= 1e9 else 1}f} {unit}"
    return f"{count:.0f} B"


def cause_of(error: Exception) -> str:
    """Another library's error, short enough to stand inside a message of ours."""
    return textwrap.shorten(str(error), 240).rstrip(".") or type(error).__name__


def decode(data: bytes) -> str | None:
    """Text as editors and shells save it, without its BOM, or None if it is not that."""
    from charset_normalizer import from_bytes

    # Among all code pages, a guess from a few words would often be wrong.
    found = from_bytes(data, cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"], preemptive_behaviour=False).best()
    return None if found is None else str(found)
