"""Lossless bf16 weights that stay packed in memory. Names load on first use, so importing this imports no torch."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from bitfold import _hosts
from bitfold._pickles import released
from bitfold.config import BitfoldConfig
from bitfold.errors import BitfoldError

if TYPE_CHECKING:
    from bitfold.integrations.transformers.cache import PackedCache
    from bitfold.loading import from_pretrained, save_pretrained
    from bitfold.nn import compress
    from bitfold.reports.doctor import doctor
    from bitfold.reports.evaluate import evaluate
    from bitfold.reports.fit import fit
    from bitfold.reports.inspect import inspect
    from bitfold.tensor import PackedTensor, linear, pack

__version__ = "0.2.0"

__all__ = [
    "BitfoldConfig",
    "BitfoldError",
    "PackedCache",
    "PackedTensor",
    "compress",
    "doctor",
    "evaluate",
    "fit",
    "from_pretrained",
    "inspect",
    "linear",
    "pack",
    "save_pretrained",
]

_HOMES = {
    "PackedCache": "integrations.transformers.cache",
    "PackedTensor": "tensor",
    "compress": "nn",
    "doctor": "reports.doctor",
    "evaluate": "reports.evaluate",
    "fit": "reports.fit",
    "from_pretrained": "loading",
    "inspect": "reports.inspect",
    "linear": "tensor",
    "pack": "tensor",
    "save_pretrained": "loading",
}

sys.meta_path.insert(0, released.Finder())
_hosts.watch()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        value = globals()[name] = getattr(import_module(f"bitfold.{_HOMES[name]}"), name)
        return value
    if name.isidentifier() and not name.startswith("_") and find_spec(f"bitfold.{name}"):
        return import_module(f"bitfold.{name}")
    raise AttributeError(f"module 'bitfold' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
