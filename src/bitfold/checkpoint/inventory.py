"""bitfold.json: where a packed folder came from, and the hashes of the files that were written with its weights.

The weights do not need it, except in version 1, which kept their manifests here.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash

from bitfold.checkpoint import manifest
from bitfold.checkpoint.files import FETCH_AGAIN, MAX_FILES, check_limit, check_name, hash_file, read_json, write_json
from bitfold.checkpoint.folder import Folder
from bitfold.checkpoint.header import Header, read_header
from bitfold.errors import DamagedError

INVENTORY = "bitfold.json"


def _fingerprint(header: Header) -> str:
    """The header holds the tensors' checksums, so it stands for the whole file."""
    return xxhash.xxh3_64_hexdigest(header.text.encode())


@dataclass(frozen=True)
class Inventory:
    version: int
    source: dict[str, Any]
    weights: dict[str, Any]  # name: fingerprint or, in version 1, manifest
    files: dict[str, str]  # name: SHA-256
    components: list[str]

    def describes(self, name: str, header: Header) -> bool:
        """A host that saves into the folder replaces the weights, and leaves this file."""
        if self.version == 1:
            return (
                name in self.weights and manifest.MARK in header.metadata and manifest.EMBEDDED not in header.metadata
            )
        return self.weights.get(name) == _fingerprint(header)


def write(folder: Path, source: dict[str, Any], weights: Iterable[str], files: list[str], parts: list[str]) -> None:
    """Lists these files of the folder, as they are now."""
    fingerprints = {name: _fingerprint(read_header(folder / name)) for name in weights}
    hashes = {name: hash_file(folder / name) for name in files}
    listed = Inventory(manifest.VERSION, source, fingerprints, hashes, parts)
    write_json(folder / INVENTORY, {"format": "bitfold", **asdict(listed)}, ascii_only=False)


def read(folder: Folder) -> Inventory | None:
    if not folder.has(INVENTORY):
        return None
    version = manifest.version_of(fields := read_json(path := folder.path(INVENTORY)), path)
    match fields:
        case {"weights": dict(weights), "files": dict(files), "components": list(components)}:
            names = [*weights, *files, *components, INVENTORY]
            check_limit(len(names), MAX_FILES, "files", path)
            if len({check_name(name, path) for name in names}) == len(names):
                origin = fields.get("source")
                return Inventory(version, origin if isinstance(origin, dict) else {}, weights, files, components)
    raise DamagedError(f"{path} is damaged: its lists of files are missing, or name one twice. {FETCH_AGAIN}")
