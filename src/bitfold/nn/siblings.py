"""The layers that may share one product, such as q, k and v: those of a listed parent in which nothing was changed."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from bitfold._core import torch_compat
from bitfold.formats import STRIP_ROWS
from bitfold.nn import extensions, stock_code

_NEVER_CALLED = {nn.ModuleDict, nn.ModuleList, nn.ParameterDict, nn.ParameterList}


class Hook:
    """Marks the hook that makes a parent's merged product, which is no change to the parent."""


def _siblings_of(kind: type) -> tuple[str, ...]:
    parent = extensions.parents.get(kind.__name__)
    return parent.siblings if parent and kind.__module__.startswith(parent.package) else ()


@torch_compat.constant_when_compiled
def input_name(kind: type) -> str | None:
    """The keyword under which a listed parent takes its input, or None for any other class."""
    return extensions.parents[kind.__name__].input_name if _siblings_of(kind) else None


@torch_compat.constant_when_compiled
def _runs_later(kind: type, child: str) -> bool:
    return child in extensions.parents[kind.__name__].later


def layer_of(parent: nn.Module, name: str) -> Any:
    """The layer of that name, or the one under its adapter, which is given the same input."""
    child: Any = parent._modules.get(name)
    inner = extensions.wrappers.get(type(child).__module__)
    return child._modules.get(inner) if inner else child


def _runs_listed_code(module: nn.Module, stock: set[type]) -> bool:
    """Apart from its forward hooks. `stock` gathers the classes that are known to."""
    own = module.__dict__
    if module._backward_hooks or module._backward_pre_hooks or own.get("inplace"):
        return False
    if type(module) in stock and "forward" not in own:
        return True
    if stock_code.runs_own_forward(module):
        stock.add(type(module))
        return True
    return any(check(module) for check in extensions.transparent_forward_checks)


def untouched(parent: nn.Module, own_hooks: int = 0) -> bool:
    """Whether only listed code can run between the start of a call of `parent` and its last sibling."""
    if len(parent._forward_pre_hooks) > own_hooks or torch_compat.has_global_hooks() or not input_name(type(parent)):
        return False
    stock: set[type] = set()  # With adapters there are dozens of modules in every call, so each class is asked once.
    modules = [child for name, child in parent._modules.items() if not _runs_later(type(parent), name)]
    while modules:
        if (module := modules.pop()) is None:
            continue
        called = type(module) not in _NEVER_CALLED
        if called and (module._forward_pre_hooks or module._forward_hooks or not _runs_listed_code(module, stock)):
            return False
        modules += module._modules.values()
    return _runs_listed_code(parent, stock)


def find(root: nn.Module) -> Iterator[tuple[nn.Module, list[nn.Linear]]]:
    """Each parent, with the run of its layers that may be merged."""
    for parent in root.modules():
        layers = [layer_of(parent, name) for name in _siblings_of(type(parent))]
        if not layers or not all(isinstance(layer, nn.Linear) and "forward" not in vars(layer) for layer in layers):
            continue
        # A sibling on its own multiplies whole strips of the pack.
        alike = len({(layer.in_features, layer.bias is None) for layer in layers}) == 1
        aligned = all(layer.out_features % STRIP_ROWS == 0 for layer in layers)
        own_hooks = sum(isinstance(hook, Hook) for hook in parent._forward_pre_hooks.values())
        if alike and aligned and untouched(parent, own_hooks):
            yield parent, layers
