"""How much smaller is it? Every matrix goes through pack and unpack, one at a time."""

import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from bitfold.checkpoint import Checkpoint, TensorInfo, resolve
from bitfold.checkpoint.numpy_packs import Bytes, pack_entry, round_trips
from bitfold.config import reason_to_keep
from bitfold.formats import LAYOUTS
from bitfold.reports import kinds
from bitfold.reports.inspect.sizes import figures_of, totals
from bitfold.reports.result import Progress, Report, ReportError, no_progress

Model = str | os.PathLike[str]

_NOT_BF16 = "not bf16"
_COUNTED_AT_A_TIME = 1 << 18  # bincount widens what it counts to 64 bits


def inspect(
    *models: Model | Iterable[Model],
    revision: str | None = None,
    dtype: object = None,
    progress: Progress = no_progress,
) -> Report:
    """Measures each model's size in both layouts, beside its entropy, and checks that every bit comes back.

    `dtype="bfloat16"` first casts other floating-point tensors, and counts the values that this changes.
    """
    names = [name for each in models for name in ([each] if isinstance(each, str | os.PathLike) else each)]
    if not names:
        raise ReportError("Name at least one model: a Hub id, a folder or a safetensors file.")
    # A wrong name is found before any long work.
    for name in names:
        resolve(name, revision=revision, dtype=dtype, download=False).require_bf16()
    checkpoints = (resolve(name, revision=revision, dtype=dtype) for name in names)
    return Report(kind="inspect", models=[_model(checkpoint, progress) for checkpoint in checkpoints])


def entropy(values: Bytes) -> float:
    """The bits a weight of an ideal code that takes the bf16 values one at a time."""
    patterns = values.view(np.uint16)
    counts = np.zeros(1 << 16, np.int64)
    for start in range(0, len(patterns), _COUNTED_AT_A_TIME):
        counts += np.bincount(patterns[start : start + _COUNTED_AT_A_TIME], minlength=1 << 16)
    shares = counts[counts > 0] / len(patterns)
    return float((shares * np.log2(1 / shares)).sum())


def _model(checkpoint: Checkpoint, progress: Progress) -> dict[str, Any]:
    work = [(prefix, part, info) for prefix, part in checkpoint.walk() for info in part.tensors.values()]
    tensors = []
    with progress(f"Inspecting {checkpoint.name}", sum(info.nbytes for _, _, info in work)) as advance:
        for prefix, part, info in work:
            tensors.append({"name": prefix + info.name, **_tensor(part, info)})
            advance(info.nbytes)
    by_kind = _grouped(tensors, "kind")
    return {
        "model": checkpoint.name,
        "lossless": all(tensor["lossless"] for tensor in tensors),
        "cast": cast.to_json() if (cast := checkpoint.cast_report()) else None,
        "notes": [f"{cast.describe()} The source's figures are those after the cast."] if cast else [],
        "total": totals(tensors),
        "kinds": {kind: totals(by_kind[kind]) for kind in (*kinds.KINDS, _NOT_BF16) if kind in by_kind},
        "unpacked": [
            {"reason": reason, "names": [each["name"] for each in kept], "bytes": totals(kept)["source_bytes"]}
            for reason, kept in _grouped(tensors, "unpacked").items()
            if reason
        ],
        "tensors": tensors,
    }


def _tensor(checkpoint: Checkpoint, info: TensorInfo) -> dict[str, Any]:
    weights, reason = math.prod(info.shape), reason_to_keep(info.dtype, info.shape)
    sizes, lossless = dict.fromkeys(LAYOUTS, info.nbytes), True
    bits = 8 * info.nbytes / max(weights, 1)
    if info.dtype == "BF16" and weights:
        source = _source(checkpoint, info)
        bits = entropy(source)
        for layout in () if reason else LAYOUTS:
            if pack := pack_entry(info, source, layout):
                sizes[layout] = len(pack.data)
                lossless &= round_trips(pack, source)
            del pack  # so that only one is held at a time
    if not reason and min(sizes.values()) == info.nbytes:
        reason = "no smaller when packed"
    return {
        "kind": kinds.kind(info.name, info.shape) if info.dtype == "BF16" else _NOT_BF16,
        "dtype": info.dtype,
        "shape": list(info.shape),
        **figures_of(weights, info.nbytes, bits * weights, sizes),
        "unpacked": reason,
        "lossless": lossless,
    }


def _source(checkpoint: Checkpoint, info: TensorInfo) -> Bytes:
    if not info.layout:
        return checkpoint.stored(info)
    source, end = np.empty(info.nbytes, np.uint8), 0
    for piece in checkpoint.source_slices(info):
        source[end : end + len(piece)] = piece
        end += len(piece)
    return source


def _grouped(tensors: list[dict[str, Any]], key: str) -> dict[Any, list[dict[str, Any]]]:
    groups: dict[Any, list[dict[str, Any]]] = {}
    for tensor in tensors:
        groups.setdefault(tensor[key], []).append(tensor)
    return groups
