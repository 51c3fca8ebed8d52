"""What a weight file holds, and the manifest in which a packed one says so. See docs/internals/checkpoints.md."""

import hashlib
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from bitfold.checkpoint.files import FETCH_AGAIN, parse_json
from bitfold.checkpoint.header import Entry, Header, entry_of, header_of, parse_header
from bitfold.errors import DamagedError, NewerFormatError
from bitfold.formats import LAYOUTS

VERSION = 2
MARK, EMBEDDED = "bitfold", "bitfold.manifest"  # keys of a file's metadata
_KEYS = ("dtype", "shape", "layout", "bytes", "xxh3", "sha256")  # of a tensor in the manifest


@dataclass(frozen=True, slots=True)
class TensorInfo(Entry):
    """A tensor as the source had it (`dtype`, `shape`, `nbytes`), and how it is stored."""

    stored_bytes: int
    layout: str | None  # None: not packed
    file: str
    xxh3: str | None = field(default=None, repr=False)  # of the stored bytes; a plain file has no hashes
    sha256: str | None = field(default=None, repr=False)  # of the source's bytes
    cast_from: str | None = None  # the type in the file, if the other fields describe a cast to bf16

    @classmethod
    def of(cls, source: Entry, stored_bytes: int, layout: str | None, *hashes: str, file: str = "") -> "TensorInfo":
        return cls(source.name, source.dtype, source.shape, source.nbytes, stored_bytes, layout, file, *hashes)

    def as_bf16(self) -> "TensorInfo":
        """A plain floating-point tensor as a cast would give it."""
        nbytes = 2 * math.prod(self.shape)
        return replace(self, dtype="BF16", nbytes=nbytes, stored_bytes=nbytes, cast_from=self.dtype)

    def stored_entry(self) -> Entry:
        dtype, shape = ("U8", (self.stored_bytes,)) if self.layout else (self.dtype, self.shape)
        return Entry(self.name, dtype, shape, self.stored_bytes)


@dataclass(frozen=True)
class Shard:
    """One weight file."""

    header: Header
    source: Header  # of the file that unpacking gives
    tensors: dict[str, TensorInfo]
    packed: bool = False
    origin: dict[str, Any] = field(default_factory=dict)  # for the model card; no weight depends on it
    elsewhere: dict[str, object] = field(default_factory=dict)  # the checksums of the same save's other tensors


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def metadata(tensors: Iterable[TensorInfo], origin: dict[str, Any], source: Header | None = None) -> dict[str, str]:
    """What a file's metadata must hold. Without a `source`, it serves every shard that the tensors are dealt into."""
    fields: dict[str, Any] = {"format": "bitfold", "version": VERSION, "source": origin}
    if source:
        fields |= {"source_header": source.text, "source_header_sha256": _sha256(source.text)}
    row = attrgetter("dtype", "shape", "layout", "stored_bytes", "xxh3", "sha256")
    fields["tensors"] = {info.name: dict(zip(_KEYS, row(info), strict=True)) for info in tensors}
    # The source's is repeated, for programs that show it.
    repeated = {key: value for key, value in (source.metadata if source else {}).items() if isinstance(value, str)}
    return {**repeated, MARK: str(VERSION), EMBEDDED: json.dumps(fields, separators=(",", ":"))}


def without_manifest(file_metadata: Any) -> dict[str, Any]:
    return {key: value for key, value in file_metadata.items() if key not in (MARK, EMBEDDED)}


def lists_a_pack(file_metadata: dict[str, Any]) -> bool:
    return bool(re.search(r'"layout": *"', str(file_metadata.get(EMBEDDED))))


def is_packed(header: Header) -> bool:
    """A program that copies a file's metadata may have left the manifest on tensors that are plain again."""
    if not header.metadata.keys() & {MARK, EMBEDDED}:
        return False
    if any(entry.dtype == "U8" and len(entry.shape) == 1 for entry in header.entries.values()):
        return True
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        fields = json.loads(header.metadata[EMBEDDED])
        tables = [each["tensors"] for each in fields.get("weights", {"": fields}).values()]
        return not any(table[name]["layout"] for table in tables for name in table.keys() & header.entries.keys())
    return True


def version_of(fields: dict[str, Any], where: object) -> int:
    version = fields.get("version")
    if type(version) is int and version > VERSION:
        raise NewerFormatError(
            f"{where} has format version {version}, and this Bitfold reads up to version {VERSION}. Upgrade Bitfold."
        )
    if fields.get("format") != "bitfold" or type(version) is not int or version < 1:
        raise DamagedError(f"{where} is damaged: it does not give the format and a version. {FETCH_AGAIN}")
    return version


def _described(stored: Entry, fields: object, file: str) -> TensorInfo:
    """What the manifest says of a tensor, if that fits how the file holds it."""
    match [fields.get(key, "") for key in _KEYS] if isinstance(fields, dict) else None:
        case [dtype, list(shape), layout, int(size), str(fast), str(sha)] if all(type(side) is int for side in shape):
            offsets = [0, 2 * math.prod(shape) if layout else size]
            source = entry_of(stored.name, {"dtype": dtype, "shape": shape, "data_offsets": offsets})
            info = TensorInfo.of(source, size, layout, fast, sha, file=file)
            known = layout is None or (layout in LAYOUTS and dtype == "BF16" and size > 0)
            hashed = re.fullmatch("[0-9a-f]{16}", fast) and re.fullmatch("[0-9a-f]{64}", sha)
            if known and hashed and info.stored_entry() == stored:
                return info
    raise ValueError(f"the entry of tensor {stored.name} is missing or malformed, or does not fit the tensor")


def _source(fields: dict[str, Any], tensors: Iterable[TensorInfo], header: Header, where: str) -> Header:
    if not fields.keys() & {"source_header", "source_header_sha256"}:
        return header_of(tensors, without_manifest(header.metadata), where)
    if _sha256(text := str(fields.get("source_header"))) != fields.get("source_header_sha256"):
        raise ValueError("the source's header does not match its SHA-256")
    source = parse_header(text, where)
    if odd := {Entry(info.name, info.dtype, info.shape, info.nbytes) for info in tensors} ^ {*source.entries.values()}:
        raise ValueError(f"tensor {min(each.name for each in odd)} is missing, or differs from the source's header")
    return source


def parse(fields: object, origin: object, header: Header, file: str, path: object) -> Shard:
    """The `file` at `path`, which has `header`, once `fields` are sure to be its manifest."""
    try:
        if not (isinstance(fields, dict) and isinstance(table := fields.get("tensors"), dict)):
            raise ValueError("it has no table of tensors")
        found = {name: _described(stored, table.get(name), file) for name, stored in header.entries.items()}
        source = _source(fields, found.values(), header, f"The manifest of {path}")
    except ValueError as error:
        raise DamagedError(f"{path} or its manifest is damaged: {error}. {FETCH_AGAIN}") from error
    tensors = {name: found[name] for name in source.entries}
    others = {name: isinstance(each, dict) and each.get("xxh3") for name, each in table.items() if name not in found}
    return Shard(header, source, tensors, True, origin if isinstance(origin, dict) else {}, others)


def embedded(header: Header, file: str, path: object) -> Shard:
    where = f"The manifest of {path}"
    fields = described = parse_json(str(header.metadata[EMBEDDED]), where)
    if version_of(fields, where) == 1:  # which lists the file under whatever name it had
        files = fields.get("weights")
        described = next(iter(files.values())) if isinstance(files, dict) and len(files) == 1 else None
    return parse(described, fields.get("source"), header, file, path)
