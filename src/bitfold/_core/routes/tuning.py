"""The times that `bitfold tune` measured on a GPU, and their file in the user's cache folder."""

import json
import logging
import os
import re
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import xxhash

import bitfold
from bitfold import _atomic
from bitfold._core import abi
from bitfold.errors import BitfoldError

_log = logging.getLogger("bitfold")

# A smaller lead may be noise, and leaves the choice to the planner.
_CLEAR_LEAD = 1.02


class UnusableTuningError(BitfoldError):
    """A saved result that is damaged, or belongs to another GPU or version."""


@dataclass(frozen=True)
class Tuning:
    """A layer's microseconds on each route: by layout, at each of `tokens`, which ascend."""

    gpu: str
    version: str
    tokens: list[int]
    fused: dict[str, list[float]]
    unpack: dict[str, list[float]]

    def unpacks(self, layout: str, tokens: int, fused_slowdown: float = 1) -> bool | None:
        """Whether unpacking is faster; None for a tie. Both routes work in blocks, so tokens round up."""
        at = next((at for at, timed in enumerate(self.tokens) if timed >= tokens), -1)
        lead = self.fused[layout][at] * fused_slowdown / self.unpack[layout][at]
        return None if 1 / _CLEAR_LEAD < lead < _CLEAR_LEAD else lead > 1


def identity(info: abi.DeviceInfo) -> str:
    """Cards of one model share a result. A partition of one, or a laptop's part of the same name, does not."""
    return f"{info.name.decode(errors='replace')}, sm_{info.capability}, {info.multiprocessors} multiprocessors"


def fused_route(info: abi.DeviceInfo) -> int:
    return abi.ROUTE_WGMMA if info.capability == 90 else abi.ROUTE_MMA


def folder() -> Path:
    if chosen := os.environ.get("BITFOLD_TUNING"):
        return Path(chosen)
    import platformdirs  # only a GPU's products need it

    return platformdirs.user_cache_path("bitfold", appauthor=False) / "tuning"


def path(gpu: str) -> Path:
    return folder() / (re.sub(r"[^a-z0-9]+", "-", gpu.lower()) + ".json")


def _checksum(fields: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())


def save(tuning: Tuning) -> Path:
    """A reader sees the old file or the new one, never a part."""
    target, fields = path(tuning.gpu), asdict(tuning)
    target.parent.mkdir(parents=True, exist_ok=True)
    _atomic.write_text(target, json.dumps({"checksum": _checksum(fields), "tuning": fields}, indent=1))
    return target


def load(gpu: str) -> Tuning | None:
    """The result for this GPU, or None where nothing was ever saved."""
    source = path(gpu)
    try:
        saved = json.loads(source.read_bytes())
        fields = saved["tuning"]
        if saved["checksum"] != _checksum(fields):
            raise ValueError("wrong checksum")
        if fields["version"] != bitfold.__version__:
            raise UnusableTuningError(f"{source} was saved by Bitfold {fields['version']}, not {bitfold.__version__}")
        tuning = Tuning(**fields)
    except (FileNotFoundError, NotADirectoryError):
        if other := min(folder().glob("*.json"), default=None):
            raise UnusableTuningError(f"{other} is for another GPU than this {gpu}") from None
        return None
    except OSError as error:
        raise UnusableTuningError(f"{source} cannot be read ({error.strerror})") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UnusableTuningError(f"{source} is damaged") from None
    if tuning.gpu != gpu:
        raise UnusableTuningError(f"{source} is for another GPU: {tuning.gpu}")
    return tuning


@cache
def in_use(gpu: str) -> Tuning | None:
    """Read once, so that a process keeps its routes, and with them the order of its sums."""
    try:
        return load(gpu)
    except UnusableTuningError as error:
        _log.warning("Bitfold ignores a saved tuning: %s. Run `bitfold tune` to measure this GPU.", error)
        return None
