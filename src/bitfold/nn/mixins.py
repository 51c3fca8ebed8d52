"""Changes one module's behaviour by giving it a subclass of its own class.

An instance attribute would refer back to the module, and such a cycle keeps its weights alive after `del`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from bitfold._pickles import stable
from bitfold.nn import extensions

# Gives the members to add. It is called with the host class, and must be `stable` so that modules can be pickled.
Members = Callable[..., dict[str, Any]]


@cache
def _subclass(host: Any, members: Members, args: tuple[Any, ...]) -> type[nn.Module]:
    recipe = (*getattr(host, "_bitfold_recipe", (host,)), (members, args))

    def reduce(self: nn.Module, protocol: Any) -> tuple[Any, ...]:
        return rebuild_module, recipe, self.__getstate__()

    # The name stays, since device maps and adapters find modules by it.
    kept = {name: getattr(host, name) for name in extensions.class_attributes if hasattr(host, name)}
    own = {"_bitfold_recipe": recipe, "__reduce_ex__": reduce}
    return type(host.__name__, (host,), kept | members(host, *args) | own)


@stable
def rebuild_module(host: Any, *steps: tuple[Members, tuple[Any, ...]]) -> nn.Module:
    for members, args in steps:
        host = _subclass(host, members, args)
    return object.__new__(host)


def host_of(module: nn.Module) -> type:
    """The module's class before any was added to it."""
    return getattr(type(module), "_bitfold_recipe", (type(module),))[0]


def extend(module: nn.Module, members: Members, *args: Any) -> None:
    if (members, args) not in getattr(module, "_bitfold_recipe", ()):
        host: Any = type(module)
        module.__class__ = _subclass(host, members, args)
