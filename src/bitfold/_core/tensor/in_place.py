"""Runs an operator that writes to a tensor subclass, on unpacked values that the caller then packs again."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from bitfold._core.torch_compat import schema_of, tree_leaves, tree_map_only

T = TypeVar("T", bound=Tensor)


def _by_name(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """The arguments, and the names of those that the operator writes."""
    declared = schema_of(func).arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    return given, given.keys() & {each.name for each in declared if each.alias_info and each.alias_info.is_write}


def writes_to(kind: type[Tensor], func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    given, written = _by_name(func, args, kwargs)
    return any(isinstance(each, kind) for name in written for each in tree_leaves(given[name]))


def run(
    kind: type[T],
    func: Any,
    args: Any,
    kwargs: dict[str, Any],
    read: Callable[[T], Tensor],
    open_for_writing: Callable[[T], Tensor],
) -> tuple[Any, list[tuple[T, Tensor]]]:
    """Replaces each tensor of `kind` with what `open_for_writing` gives if it is written, and otherwise `read`.

    Returns the result, with the caller's tensors back in it, and each written tensor with its new values.
    """
    given, written = _by_name(func, args, kwargs)
    opened: dict[int, tuple[T, Tensor]] = {}

    def writable(tensor: T) -> Tensor:
        if id(tensor) not in opened:
            opened[id(tensor)] = tensor, open_for_writing(tensor)
        return opened[id(tensor)][1]

    plain = {name: tree_map_only(kind, writable if name in written else read, value) for name, value in given.items()}
    result = func(*list(plain.values())[: len(args)], **{name: plain[name] for name in kwargs})
    originals = {id(values): tensor for tensor, values in opened.values()}
    return tree_map_only(Tensor, lambda each: originals.get(id(each), each), result), list(opened.values())
