"""The manifest, by which a packed weight file describes itself. See docs/internals/checkpoints.md."""

import hashlib
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from bitfold.checkpoint.files import FETCH_AGAIN, parse_json
from bitfold.checkpoint.header import Entry, Header, entry_of, header_of, parse_header
from bitfold.errors import DamagedError, NewerFormatError
from bitfold.formats import LAYOUTS

VERSION = 2
MARK, EMBEDDED = "bitfold", "bitfold.manifest"  # keys of a file's metadata


@dataclass(frozen=True, slots=True)
class Record:
    layout: str | None  # None: stored unchanged
    stored_bytes: int
    xxh3: str
    sha256: str

    def stored_entry(self, source: Entry) -> Entry:
        return Entry(source.name, "U8", (self.stored_bytes,), self.stored_bytes) if self.layout else source


@dataclass(frozen=True)
class Manifest:
    source: Header  # of the file that unpacking gives
    records: dict[str, Record]
    origin: dict[str, Any]  # for the model card; no weight depends on it
    elsewhere: dict[str, object] = field(default_factory=dict)  # the checksums of the same save's other tensors


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def metadata(
    tensors: list[tuple[Entry, Record]], origin: dict[str, Any], source: Header | None = None
) -> dict[str, str]:
    """What a file's metadata must hold. Without a `source`, it serves every shard that the tensors are dealt into."""
    fields: dict[str, Any] = {"format": "bitfold", "version": VERSION, "source": origin}
    if source:
        fields |= {"source_header": source.text, "source_header_sha256": _sha256(source.text)}
    fields["tensors"] = {
        entry.name: {
            "dtype": entry.dtype,
            "shape": list(entry.shape),
            "layout": record.layout,
            "bytes": record.stored_bytes,
            "xxh3": record.xxh3,
            "sha256": record.sha256,
        }
        for entry, record in tensors
    }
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


def _record(entry: Entry, fields: object) -> Record:
    match fields:
        case {
            "dtype": dtype,
            "shape": shape,
            "layout": layout,
            "bytes": int(size),
            "xxh3": str(fast),
            "sha256": str(sha),
        }:
            stored = size == entry.nbytes if layout is None else layout in LAYOUTS and dtype == "BF16" and size > 0
            hashed = re.fullmatch("[0-9a-f]{16}", fast) and re.fullmatch("[0-9a-f]{64}", sha)
            if stored and hashed and (dtype, shape) == (entry.dtype, list(entry.shape)):
                return Record(layout, size, fast, sha)
    raise ValueError(f"the entry of tensor {entry.name} is malformed, or differs from the source's header")


def _unpacked_entry(stored: Entry, fields: object) -> Entry:
    match fields:
        case {"layout": None}:
            return stored
        case {"shape": list(shape)} if all(type(size) is int for size in shape):
            return entry_of(stored.name, {"dtype": "BF16", "shape": shape, "data_offsets": [0, 2 * math.prod(shape)]})
    raise ValueError(f"the entry of tensor {stored.name} is missing or malformed")


def _source(fields: object, header: Header, where: object) -> tuple[Header, dict[str, Any]]:
    match fields:
        case {"tensors": dict(table), "source_header": str(text), "source_header_sha256": digest}:
            if _sha256(text) != digest:
                raise ValueError("the source's header does not match its SHA-256")
            source = parse_header(text, where)
            if unmatched := table.keys() ^ source.entries.keys():
                raise ValueError(f"tensor {min(unmatched)} is not in both its table and the source's header")
            return source, table
        case {"tensors": dict(table), **rest} if not rest.keys() & {"source_header", "source_header_sha256"}:
            entries = [_unpacked_entry(entry, table.get(name)) for name, entry in header.entries.items()]
            return header_of(entries, without_manifest(header.metadata), where), table
    raise ValueError("its table of tensors or the source's header is malformed")


def parse(fields: object, origin: object, header: Header, path: object) -> Manifest:
    """The manifest that `fields` describe, once it is sure to be that of the file at `path`, which has `header`."""
    try:
        source, table = _source(fields, header, f"The manifest of {path}")
        records = {name: _record(entry, table[name]) for name, entry in source.entries.items()}
    except ValueError as error:
        raise DamagedError(f"The manifest of {path} is damaged: {error}. {FETCH_AGAIN}") from error
    for name, entry in source.entries.items():
        if name not in header.entries:
            raise DamagedError(f"Tensor {name} is missing from {path}. {FETCH_AGAIN}")
        if replace(header.entries[name], start=0) != replace(records[name].stored_entry(entry), start=0):
            raise DamagedError(f"Tensor {name} in {path} has not the manifest's type and size. {FETCH_AGAIN}")
    if extra := header.entries.keys() - records.keys():
        raise DamagedError(f"Tensor {min(extra)} in {path} is not in the manifest. {FETCH_AGAIN}")
    elsewhere = {
        name: isinstance(each, dict) and each.get("xxh3") for name, each in table.items() if name not in records
    }
    return Manifest(source, records, origin if isinstance(origin, dict) else {}, elsewhere)


def embedded(header: Header, path: object) -> Manifest:
    where = f"The manifest of {path}"
    fields = described = parse_json(str(header.metadata[EMBEDDED]), where)
    if version_of(fields, where) == 1:  # which lists the file under whatever name it had
        files = fields.get("weights")
        described = next(iter(files.values())) if isinstance(files, dict) and len(files) == 1 else None
    return parse(described, fields.get("source"), header, path)
