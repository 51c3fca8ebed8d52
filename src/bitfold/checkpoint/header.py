"""The header of a safetensors file.

The safetensors package hides offsets and the header's own bytes, which an exact copy needs, and it maps the file, so
that everything read stays in the resident set.
"""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from bitfold.checkpoint.files import (
    FETCH_AGAIN,
    MAX_DIMENSIONS,
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    CheckpointError,
    check_limit,
    open_file,
)

# The name in a header: torch's name, and the bytes of an element. Other types are copied, but not loaded.
DTYPES = {
    "BF16": ("bfloat16", 2),
    "F16": ("float16", 2),
    "F32": ("float32", 4),
    "F64": ("float64", 8),
    "C64": ("complex64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "BOOL": ("bool", 1),
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}

_OTHER_FORMATS = {
    b"GGUF": "a GGUF file",
    b"PK\x03\x04": "a zip archive, such as a pickled PyTorch checkpoint. Bitfold never opens pickles",
    b"\x80\x02": "a pickle. Bitfold never opens pickles, which can run code",
    b"<": "a web page",
}


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    dtype: str  # as safetensors spells it: "BF16", "F32"
    shape: tuple[int, ...]
    nbytes: int
    start: int = field(default=0, kw_only=True, compare=False, repr=False)  # counted from the end of the header

    @property
    def element_bytes(self) -> int:
        return DTYPES.get(self.dtype, ("", 1))[1]


@dataclass(frozen=True)
class Header:
    text: str
    entries: dict[str, Entry]  # in the order of their data
    metadata: dict[str, Any]

    @cached_property
    def data_start(self) -> int:
        return len(self.to_bytes())

    @property
    def data_bytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.values())

    def to_bytes(self) -> bytes:
        data = self.text.encode()
        return len(data).to_bytes(8, "little") + data


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def entry_of(name: str, fields: Any) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]}:
            if len(shape) > MAX_DIMENSIONS:
                raise ValueError(f"tensor {name} has {len(shape)} dimensions, and the limit is {MAX_DIMENSIONS}")
            sized = all(map(_is_size, (*shape, start, end))) and start <= end
            # torch multiplies the other sizes even where one is zero.
            sized = sized and _is_size(math.prod(filter(None, shape)))
            if sized and (dtype not in DTYPES or math.prod(shape) * DTYPES[dtype][1] == end - start):
                return Entry(name, dtype, tuple(shape), end - start, start=start)
    raise ValueError(f"the type, shape and offsets of tensor {name} do not agree")


def parse_header(text: str | bytes, where: object) -> Header:
    try:
        text = text.decode() if isinstance(text, bytes) else text
        fields = json.loads(text)
        metadata = (fields.pop("__metadata__", None) or {}) if isinstance(fields, dict) else None
        if not isinstance(metadata, dict):
            raise ValueError("it is not a table of tensors")
        check_limit(len(fields), MAX_TENSORS, "tensors", where)
        entries = sorted((entry_of(*item) for item in fields.items()), key=lambda entry: (entry.start, entry.nbytes))
        end = 0
        for entry in entries:
            if entry.start != end:
                raise ValueError(f"tensor {entry.name} does not start where the one before it ends")
            end += entry.nbytes
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{where} has a damaged safetensors header: {error}. {FETCH_AGAIN}") from error
    return Header(text, {entry.name: entry for entry in entries}, metadata)


def read_header(path: Path) -> Header:
    with open_file(path) as (file, size):
        return take_header(file.read, size, path)


def take_header(read: Callable[[int], bytes], size: int | None, path: object) -> Header:
    """Reads the header at the start of a file, and checks it against the file's size if that is known."""
    lead = read(9)
    if len(lead) < 9:
        raise CheckpointError(f"{path} is truncated: it has only {len(lead)} bytes. {FETCH_AGAIN}")
    length = int.from_bytes(lead[:8], "little")
    if lead[8:] not in b"{ \t\r\n" or not 0 < length < 1 << 32:
        kind = next((f" but {name}" for magic, name in _OTHER_FORMATS.items() if lead.startswith(magic)), "")
        raise CheckpointError(f"{path} is not a safetensors file{kind}. Use the model's bf16 .safetensors files.")
    check_limit(length, MAX_HEADER_BYTES, "bytes of header", path)
    if size is not None and 8 + length > size:
        raise CheckpointError(f"{path} is truncated: it ends inside its header. {FETCH_AGAIN}")
    header = parse_header(lead[8:] + read(length - 1), path)
    expected = 8 + length + header.data_bytes
    if size is not None and size != expected:
        fault = "is truncated" if size < expected else "has bytes after its last tensor"
        raise CheckpointError(f"{path} {fault}: it has {size:,} bytes and should have {expected:,}. {FETCH_AGAIN}")
    return header


def header_text(entries: Iterable[Entry], metadata: dict[str, Any]) -> str:
    """A header for tensors stored in the order given, padded so that their data starts at a multiple of 64."""
    fields: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for entry in entries:
        fields[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": (end, end + entry.nbytes)}
        end += entry.nbytes
    text = json.dumps(fields, separators=(",", ":"))
    return text + " " * (-(8 + len(text)) % 64)


def header_of(entries: Iterable[Entry], metadata: dict[str, Any], where: object) -> Header:
    """The header of a plain file that holds these tensors, with the largest elements first so that all are aligned."""
    return parse_header(header_text(sorted(entries, key=lambda entry: -entry.element_bytes), metadata), where)
