"""Lets a host's own `save_pretrained` write a model that has packs. The host names, shards and uploads the files.

The quantizer's hook hands it the tensors. The method is wrapped as well, because the hook is not told the arguments:
it would drop a `state_dict`, and could not keep the config's guards off an ordinary save.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bitfold.config import METHOD, method_of
from bitfold.errors import ArgumentError
from bitfold.integrations.pretrained.members import has_packs, is_adapted

Stored = tuple[dict[str, Tensor], dict[str, str]]  # what a quantizer's hook returns


def named_arguments(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    _, *names = inspect.signature(function).parameters
    return dict(zip(names, args, strict=False)) | options


def route(model_class: Any, save: Callable[[Callable[..., Any], Any, dict[str, Any]], Any]) -> None:
    own = model_class.save_pretrained

    @wraps(own)
    def save_pretrained(self: Any, *args: Any, **options: Any) -> Any:
        # A model that was made from a packed one's config has the mark too.
        if not (
            method_of(getattr(self.config, "quantization_config", None)) == METHOD
            or is_adapted(self)
            or has_packs(self)
        ):
            return own(self, *args, **options)
        return save(own, self, named_arguments(own, args, options))

    model_class.save_pretrained = save_pretrained


def stand_in(model: nn.Module, **changes: Any) -> Any:
    """A second object for the same modules and weights, so that a save changes nothing of the model's own."""
    other = object.__new__(type(model))
    vars(other).update(vars(model), **changes)
    return other


def resting_state(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with the weights that accelerate has offloaded."""
    from bitfold.nn.summary import resting

    state = model.state_dict()
    for name in [name for name, value in state.items() if isinstance(value, Tensor) and value.is_meta]:
        path, _, local = name.rpartition(".")
        state[name] = resting(model.get_submodule(path), local, state[name])
        if state[name].is_meta:
            raise ArgumentError(f"Cannot save tensor {name}, which has no data: it is on the meta device.")
    return state


def holds_a_pack(stored: Stored) -> bool:
    from bitfold.checkpoint.manifest import lists_a_pack

    return lists_a_pack(stored[1])


def packed_form(model: nn.Module, tensors: Iterable[tuple[str, Tensor]], folder: str | os.PathLike[str]) -> Stored:
    """What the model ignores stays unpacked, since only a host would read it."""
    from bitfold.checkpoint.state_dicts import stored_form
    from bitfold.integrations.pretrained.origin import origin_of
    from bitfold.nn import summarize

    origin = origin_of(model)
    return stored_form(
        origin.with_unused(tensors, folder), summarize(model).layout_to_save, origin.source, origin.unused
    )


def _versions(folder: Path) -> dict[str, tuple[int, int]]:
    return {path.name: (path.lstat().st_ino, path.lstat().st_ctime_ns) for path in folder.glob("*.safetensors*")}


@contextmanager
def replacing(folder: str | os.PathLike[str]) -> Iterator[list[str]]:
    """A host leaves an earlier save's single file beside new shards, and then loads that. This removes such files.

    The list that it gives holds, afterwards, the weight files and index that were written.
    """
    from bitfold.checkpoint.selection import superseded

    before, written = _versions(Path(folder)), list[str]()
    yield written
    written += [name for name, version in _versions(Path(folder)).items() if before.get(name) != version]
    for name in superseded(before, written):
        Path(folder, name).unlink(missing_ok=True)
