"""An opened checkpoint: what it holds, and reading it one tensor at a time."""

from __future__ import annotations

import hashlib
import json
import math
import re
import tempfile
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bitfold._core import abi
from bitfold.checkpoint import casting, numpy_packs
from bitfold.checkpoint.contents import companions, needed
from bitfold.checkpoint.files import (
    CHUNK_BYTES,
    FETCH_AGAIN,
    Bytes,
    CheckpointError,
    copy_file,
    has_byte_order_mark,
    hash_file,
    read_json,
)
from bitfold.checkpoint.folder import Folder
from bitfold.checkpoint.guard import CONFIG, SOURCE_CONFIG, unguarded
from bitfold.checkpoint.header import DTYPES
from bitfold.checkpoint.inventory import INVENTORY, Inventory
from bitfold.checkpoint.manifest import Shard, TensorInfo
from bitfold.checkpoint.selection import ADAPTER_CONFIG, PICKLES, is_weights, read_by_the_host, subfolders
from bitfold.checkpoint.threads import spread
from bitfold.errors import ArgumentError, DamagedError, NewerFormatError
from bitfold.formats import LAYOUTS

if TYPE_CHECKING:
    import torch

_ORIGIN = ("name", "repository", "revision")
_SCALE = re.compile(r"(weight_scale(_inv|_2)?|scale_weight|scaled_fp8|comfy_quant|\.qweight|\.SCB|\.absmax)$")


def refuse_scales(name: str, tensors: Iterable[str]) -> None:
    """A quantised weight means nothing without its scale, which a cast or an ordinary layer would drop."""
    if scale := next(filter(_SCALE.search, tensors), None):
        raise CheckpointError(f"{name} is already quantised: it has {scale}. Use the model's bf16 release.")


def read_config(folder: Folder) -> dict[str, Any] | None:
    return unguarded(read_json(folder.path(CONFIG))) if folder.has(CONFIG) else None


@dataclass(eq=False, repr=False)
class Checkpoint:
    """Made by `resolve`. It holds no open file, and any number of threads may read from it.

    It reads the files as they were when it was made, and raises if one has changed since.
    """

    location: Folder
    files: list[str]  # config, tokenizer and the like
    shards: dict[str, Shard] = field(default_factory=dict)
    tensors: dict[str, TensorInfo] = field(default_factory=dict)  # of a name that two shards have, the index's choice
    others: list[str] = field(default_factory=list)  # all else in the folder
    components: dict[str, Checkpoint] = field(default_factory=dict)
    inventory: Inventory | None = None
    named_file: str | None = None  # if the user named a file, not its folder

    def __post_init__(self) -> None:
        self.name, self.folder, self.single = self.location.label, self.location.root, self.named_file is not None
        self.all_tensors = {prefix + name: info for prefix, part in self.walk() for name, info in part.tensors.items()}
        self._cast_changes: dict[TensorInfo, int] = {}  # as each is read

    def __fspath__(self) -> str:
        """Lets a loader be given a downloaded checkpoint, which keeps its name and spares asking the Hub again."""
        return str(self.folder / (self.named_file or ""))

    @cached_property
    def config(self) -> dict[str, Any] | None:
        """config.json, without the guards of a packed folder. It is read on first use, as the weights need none."""
        config = read_config(self.location)
        return casting.with_dtype(config, "bfloat16") if config and self.is_cast else config

    @property
    def metadata(self) -> dict[str, Any]:
        """The `__metadata__` of the source's weight files."""
        return {key: value for shard in self.shards.values() for key, value in shard.source.metadata.items()}

    @property
    def is_cast(self) -> bool:
        return any(info.cast_from for shard in self.shards.values() for info in shard.tensors.values())

    @property
    def packed(self) -> bool:
        return any(shard.packed for _, part in self.walk() for shard in part.shards.values())

    @property
    def source(self) -> dict[str, Any]:
        """What a packed checkpoint says of where it came from."""
        told = (shard.origin for _, part in self.walk() for shard in part.shards.values() if shard.packed)
        return dict((self.inventory and self.inventory.source) or next(told, {}))

    @property
    def stored_layout(self) -> str | None:
        """The commonest among its packed tensors and its components'. Loading in it saves packing again."""
        counts = Counter(info.layout for info in self.all_tensors.values() if info.layout)
        return max(LAYOUTS, key=counts.__getitem__) if counts else None

    def path(self, name: str) -> Path:
        """One of the checkpoint's files, downloaded if need be."""
        return self.location.path(name)

    def download(self) -> None:
        """Fetches what `resolve(download=False)` left on the Hub."""
        for _, part in self.walk():
            part.location.fetch([*part.shards, *needed(part.files)])

    def origin(self) -> dict[str, str]:
        """How a manifest names this checkpoint as its source."""
        origin = self.location.origin()
        if self.named_file:
            origin["name"] = f"{origin['name']}/{self.named_file}" if "repository" in origin else self.named_file
        credited = {key: text for key, text in self.source.items() if key in _ORIGIN and isinstance(text, str)}
        return credited if "repository" in credited and "repository" not in origin else origin

    def check_published(self, side_files: bool = False) -> None:
        """Gets the weight files, and compares those that came from the Hub with its hashes."""
        for _, part in self.walk():
            part.location.check_published([*part.shards, *(part.files if side_files else ())])

    def confirm_unchanged(self) -> None:
        """Raises unless the files are still those that were opened. Call it after the last read."""
        for _, part in self.walk():
            part.location.confirm_unchanged([*part.shards, *needed(part.files)])

    def confirm_complete(self) -> None:
        """As `confirm_unchanged`, for a copy: documents count too, and so does a file that has arrived since."""
        for _, part in self.walk():
            part.location.confirm_unchanged(known := {*part.shards, *part.files})
            if (part.files or not part.single) and (late := sorted({*companions(part.location)} - known)):
                raise CheckpointError(
                    f"{part.folder / late[0]} appeared while the model was being read. "
                    "Wait until nothing writes to its folder, and run again."
                )

    def cast_report(self) -> casting.Cast | None:
        """What `resolve(dtype="bfloat16")` changes, if it casts anything. Tensors not read yet are read now."""
        sizes, changed = [], {}
        for prefix, part in self.walk():
            for info in (info for info in part.tensors.values() if info.cast_from):
                sizes.append(math.prod(info.shape))
                if info not in part._cast_changes:
                    part.stored(info)
                if count := part._cast_changes[info]:
                    changed[prefix + info.name] = count
        return casting.Cast(len(sizes), sum(sizes), changed) if sizes else None

    @contextmanager
    def readable_folder(self, without: Collection[str] = ()) -> Iterator[Path]:
        """The folder as host libraries can read it. They fail on JSON with a BOM, so such a one gets a stand-in."""
        names = [name for name in needed(self.files) if name not in without and self.path(name).is_file()]
        marked = {name for name in names if name.endswith(".json") and has_byte_order_mark(self.path(name))}
        if not (marked or {*without} & {*self.files}):
            yield self.folder
            return
        with tempfile.TemporaryDirectory() as temporary:
            for name in names:
                copy_file(self.path(name), copy := Path(temporary, name))  # a link would need privileges on Windows
                if name in marked:
                    copy.write_text(json.dumps(read_json(self.path(name), object)))
            yield Path(temporary)

    def model_files(self) -> list[str]:
        """What may be published. An inventory can list more, since earlier releases packed every text file."""
        names = set()
        for prefix, part in self.walk():
            own = [name for name in part.files if is_weights(name) or name == SOURCE_CONFIG]
            names |= {prefix + name for name in [*part.shards, *own, *[INVENTORY] * bool(part.inventory)]}
        for prefix in ["", *(f"{name}/" for name in subfolders(self.location))]:
            names |= {prefix + name for name in companions(self.location.child(prefix))}
        return sorted(filter(self.location.has, names))

    def read_by_the_host(self) -> set[str]:
        """The tensors, each with its part's prefix, that must stay unpacked."""
        return {
            prefix + name
            for prefix, part in self.walk()
            for name in read_by_the_host(self.location, prefix[:-1], part.config, part.tensors)
        }

    def walk(self) -> Iterator[tuple[str, Checkpoint]]:
        """This checkpoint and its components, each with the prefix of its paths: "", "transformer/"."""
        yield "", self
        for name, component in self.components.items():
            yield f"{name}/", component

    def check_unused(self, names: Iterable[str], verify: bool) -> None:
        """Reads a packed folder's tensors that the model ignores, to find damage there too, and ends a load."""
        if self.packed:
            for name in names:
                self.read(name, verify=verify)
        for name in self.inventory.files if self.inventory else ():
            # A host reads these itself, and knows no checksum.
            if name.endswith((".safetensors", *PICKLES)) and self.location.has(name) and self.has_changed(name):
                raise DamagedError(
                    f"{self.folder / name} has changed since it was packed. {FETCH_AGAIN} "
                    f"If you replaced it, delete its line from {INVENTORY}."
                )
        self.confirm_unchanged()

    def has_changed(self, name: str, now_at: str | None = None) -> bool:
        """Whether a file that the inventory lists is no longer as it was packed."""
        listed = self.inventory.files.get(name) if self.inventory else None
        return listed is not None and hash_file(self.path(now_at or name)) != listed

    def require_unquantised(self) -> None:
        for _, part in self.walk():
            if (part.config or {}).get("quantization_config"):
                raise CheckpointError(f"{self.name} is already quantised. Use the model's bf16 release.")
            if any(info.dtype.startswith(("F8", "F4", "I8", "U8", "I32")) for info in part.tensors.values()):
                refuse_scales(self.name, part.tensors)

    def require_bf16(self) -> None:
        dtypes = Counter(info.dtype for info in self.all_tensors.values())
        if "BF16" not in dtypes:
            if ADAPTER_CONFIG in self.files and CONFIG not in self.files:
                raise CheckpointError(
                    f"{self.name} is a PEFT adapter. Give its base model, or merge it into that first."
                )
            found = ", ".join(f"{count} {DTYPES.get(name, [name])[0]}" for name, count in dtypes.most_common())
            self.require_unquantised()
            raise CheckpointError(
                f"{self.name} has no bf16 weights (its tensors: {found or 'none'}), and Bitfold packs only bf16. "
                "Use a bf16 release of the model, or cast it with `--dtype bfloat16` (in Python, "
                "dtype=torch.bfloat16), which may round the weights."
            )

    def read(
        self, name: str, *, decode: bool = False, verify: bool = False, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """A tensor in host memory: a PackedTensor where it is stored packed, unless `decode` is set.

        A packed folder's fast checksum is always checked. `verify` also decodes and checks the source's SHA-256.
        The stored bytes go to the start of `out`, a 1-D uint8 tensor, if that is given.
        """
        import torch

        from bitfold._core import heap

        info = self._loadable(name)
        if out is None:
            out = heap.mapped_empty(info.stored_bytes)
        elif (out.dtype, out.dim(), out.is_cpu) != (torch.uint8, 1, True) or len(out) < info.stored_bytes:
            raise ArgumentError(f"Reading {name} takes a 1-D uint8 host tensor of {info.stored_bytes:,} bytes or more.")
        stored = out[: info.stored_bytes]
        self.stored(info, stored.numpy())
        return self._tensor(info, stored, decode, verify)

    def check_and_wrap(self, name: str, stored: torch.Tensor, *, verify: bool = False) -> torch.Tensor:
        """As `read`, without a copy, for a tensor that another library has read from the file."""
        import torch

        info = self._loadable(name)
        if not stored.nbytes and not info.stored_bytes:
            return stored
        data = stored.detach().cpu().contiguous().view(-1).view(torch.uint8)
        self._check_stored(info, data.numpy())
        return self._tensor(info, data, False, verify) if info.xxh3 else stored

    def _loadable(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise CheckpointError(f"{self.name} has no tensor {name}.")
        info = self.tensors[name]
        if info.dtype not in DTYPES:
            raise CheckpointError(f"Tensor {name} of {self.name} has the type {info.dtype}, which Bitfold cannot load.")
        return info

    def _tensor(self, info: TensorInfo, stored: torch.Tensor, decode: bool, verify: bool) -> torch.Tensor:
        import torch

        from bitfold.tensor import PackedTensor

        stored = stored.clone() if info.layout and stored.data_ptr() % 16 else stored
        if verify and info.sha256:
            self.check_source(info, stored.numpy())  # which validates a pack too
        elif info.layout:
            self._pack(info, stored.numpy())
        if not info.layout:
            return stored.view(getattr(torch, DTYPES[info.dtype][0])).view(info.shape)
        packed = PackedTensor.from_blob(stored, info.shape)
        return packed.unpack() if decode else packed

    def stream(
        self, names: Iterable[str] | None = None, *, decode: bool = False, verify: bool = False
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Reads the tensors named, or all, one at a time."""
        for name in self.tensors if names is None else names:
            yield name, self.read(name, decode=decode, verify=verify)

    def stored(self, info: TensorInfo, out: Bytes | None = None) -> Bytes:
        """A tensor's bytes as its file has them. They are copied, not mapped, so they cannot change once checked."""
        data = np.empty(info.stored_bytes, np.uint8) if out is None else out
        header = self.shards[info.file].header
        entry = header.entries[info.name]
        offset = header.data_start + entry.start
        self.path(info.file)  # which downloads it

        def read(span: range) -> None:
            for _ in self.location.read(info.file, offset + span.start, [data[span.start : span.stop]]):
                pass

        def read_and_cast(span: range) -> int:
            width, step = entry.element_bytes, CHUNK_BYTES // 16
            buffer, firsts = np.empty(step * width, np.uint8), span[::step]
            pieces = (buffer[: min(step, span.stop - first) * width] for first in firsts)
            filled = self.location.read(info.file, offset + span.start * width, pieces)
            return sum(
                casting.to_bf16(piece, entry.dtype, data[2 * first :][: 2 * len(piece) // width])
                for piece, first in zip(filled, firsts, strict=True)
            )

        if info.cast_from:
            self._cast_changes[info] = sum(spread(read_and_cast, range(len(data) // 2), len(data)))
        else:
            spread(read, range(len(data)), len(data))
        self._check_stored(info, data)
        return data

    def _check_stored(self, info: TensorInfo, stored: Bytes) -> None:
        if info.xxh3 and numpy_packs.checksum(stored) != info.xxh3:
            raise self._damaged(info, "its checksum does not match")

    def source_slices(self, info: TensorInfo, stored: Bytes | None = None) -> Iterator[Bytes]:
        """A tensor's bytes as the source had them, in slices. A wrong SHA-256 raises after the last."""
        stored, digest = self.stored(info) if stored is None else stored, hashlib.sha256()
        for piece in self._pack(info, stored).slices() if info.layout else [stored]:
            if info.sha256:
                digest.update(piece.data)
            yield piece
        if info.sha256 and digest.hexdigest() != info.sha256:
            raise self._damaged(info, "it does not have the source's SHA-256")

    def check_source(self, info: TensorInfo, stored: Bytes | None = None) -> None:
        deque(self.source_slices(info, stored), maxlen=0)

    def _pack(self, info: TensorInfo, stored: Bytes) -> numpy_packs.Pack:
        try:
            pack = numpy_packs.Pack(stored)
        except NewerFormatError as error:
            raise NewerFormatError(f"Tensor {info.name} of {self.name}: {error}. Upgrade Bitfold.") from error
        except (DamagedError, ArgumentError) as error:
            raise self._damaged(info, str(error).removeprefix(f"{abi.status_text(abi.DAMAGED)}: ")) from error
        if pack.layout != info.layout or not numpy_packs.fits(pack.rows, pack.cols, info.shape):
            raise self._damaged(info, "its pack has not the manifest's shape and layout")
        return pack

    def _damaged(self, info: TensorInfo, cause: str) -> DamagedError:
        return DamagedError(f"Tensor {info.name} in {self.folder / info.file} is damaged: {cause}. {FETCH_AGAIN}")
