"""Opens the pickles of earlier releases, which name things where those releases defined them. Imports no torch."""

import sys
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from bitfold import _pickles

# What an old pickle names, and the stable name that opens it.
NAMES = {
    "bitfold._core.tensor.packed._unpickle": "rebuild_tensor",
    "bitfold._core.tensor.store._unpickle_store": "rebuild_store",
    "bitfold._packed._unpickle": "rebuild_tensor",
    "bitfold._store._unpickle_store": "rebuild_store",
    "bitfold.decoding.pages.Pages": "Pages",
    "bitfold.integrations.diffusers.method.Quantizer": "DiffusersModelQuantizer",
    "bitfold.integrations.diffusers.saving._saves_bf16": "empty_mixin",
    "bitfold.integrations.origin.Origin": "Origin",
    "bitfold.integrations.origin._adopt_packs": "wrap_stored_packs",
    "bitfold.integrations.transformers.cache.PackedCache": "PackedCache",
    "bitfold.integrations.transformers.cache_layers.PagedLayer": "PagedLayer",
    "bitfold.integrations.transformers.generation._members": "generate_mixin",
    "bitfold.integrations.transformers.saving.members": "empty_mixin",
    "bitfold.nn.adapters._expose": "unpack_adapter_weights",
    "bitfold.nn.cache.PackedCache": "PackedCache",
    "bitfold.nn.cache_layers.PagedLayer": "PagedLayer",
    "bitfold.nn.experts._members": "experts_mixin",
    "bitfold.nn.linear.PackedLinear": "PackedLinear",
    "bitfold.nn.linear._Share": "MergedGemmHook",
    "bitfold.nn.linear._enter": "empty_hook",
    "bitfold.nn.linear._leave": "empty_hook",
    "bitfold.nn.mixed._counted": "call_depth_mixin",
    "bitfold.nn.mixed._enter": "enter_call_hook",
    "bitfold.nn.mixed._leave": "leave_call_hook",
    "bitfold.nn.mixed._members": "cast_mixin",
    "bitfold.nn.mixed._updated": "running_stats_mixin",
    "bitfold.nn.mixins._blank": "rebuild_module",
    "bitfold.runtime.loans.Loan": "Loan",
    "bitfold.runtime.pages.Pages": "Pages",
}
_MODULES = {path.rpartition(".")[0] for path in NAMES}
_PACKAGES = {module.rpartition(".")[0] for module in _MODULES}


def safe_globals(function: Any) -> list[Any]:
    """A stable function under every name that it has had, for `torch.serialization.add_safe_globals`."""
    return [function, *((function, path) for path, name in NAMES.items() if name == function.__name__)]


def _find(module: str, name: str) -> Any:
    if f"{module}.{name}" not in NAMES:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(_pickles, NAMES[f"{module}.{name}"])


def _create_module(spec: ModuleSpec) -> ModuleType:
    module = ModuleType(spec.name)
    vars(module)["__getattr__"] = partial(_find, spec.name)
    return module


class _EmptyLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        pass


class Finder(MetaPathFinder):
    """Lets each module in `NAMES` answer to its old names. One that no longer exists is made, empty."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _MODULES and name not in _PACKAGES:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        # A deleted package can leave a folder of bytecode, which is found with no loader.
        spec = found if found and found.loader else ModuleSpec(name, _EmptyLoader(), is_package=True)
        if name in _MODULES:
            spec.loader.create_module = _create_module  # type: ignore[method-assign, union-attr]
        return spec
