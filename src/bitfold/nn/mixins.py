"""Changes one module's behaviour by giving it a subclass of its own class.

An instance attribute would refer back to the module, and such a cycle keeps its weights alive after `del`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

# Gives the members to add. It is called with the host class, and must be importable so that modules can be pickled.
Members = Callable[..., dict[str, Any]]


@cache
def _subclass(host: type[nn.Module], members: Members, args: tuple[Any, ...]) -> type[nn.Module]:
    recipe = (*getattr(host, "_bitfold_recipe", (host,)), (members, args))

    def reduce(self: nn.Module, protocol: Any) -> tuple[Any, ...]:
        return _blank, recipe, self.__getstate__()

    # The name stays, since device maps and adapters find modules by it.
    own = {"_bitfold_recipe": recipe, "__reduce_ex__": reduce, "__module__": host.__module__}
    return type(host.__name__, (host,), members(host, *args) | own)


def _blank(host: type[nn.Module], *steps: tuple[Members, tuple[Any, ...]]) -> nn.Module:
    for members, args in steps:
        host = _subclass(host, members, args)
    return object.__new__(host)


def extend(module: nn.Module, members: Members, *args: Any) -> None:
    if (members, args) not in getattr(module, "_bitfold_recipe", ()):
        module.__class__ = _subclass(type(module), members, args)
