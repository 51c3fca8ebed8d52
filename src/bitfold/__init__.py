"""Lossless bf16 weights that stay packed in memory. Names load on first use, so importing this imports no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bitfold.errors import BitfoldError

if TYPE_CHECKING:
    from bitfold.loading import from_pretrained, save_pretrained
    from bitfold.nn import compress
    from bitfold.nn.cache import PackedCache
    from bitfold.reports.doctor import doctor
    from bitfold.reports.evaluate import evaluate
    from bitfold.reports.fit import fit
    from bitfold.reports.inspect import inspect
    from bitfold.tensor import PackedTensor, linear, pack

__version__ = "0.1.0"

__all__ = [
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
    "PackedCache": "nn.cache",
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


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bitfold' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"bitfold.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
