"""What a loaded model remembers of its checkpoint, for when it is saved."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from bitfold._pickles import stable
from bitfold.checkpoint import Checkpoint
from bitfold.errors import BitfoldError
from bitfold.nn.summary import brief
from bitfold.tensor import PackedTensor

log = logging.getLogger("bitfold")


@stable
@dataclass(frozen=True)
class Origin:
    saves_packed: bool = False  # whether the host's own `save_pretrained` writes a packed folder
    source: dict[str, str] = field(default_factory=dict)  # for the model card
    unused: tuple[str, ...] = ()  # the checkpoint's tensors that the model ignores
    checkpoint: Checkpoint | None = None  # where to get those, if they belong with this model
    held: dict[str, Tensor] = field(default_factory=dict)  # those, once a save has replaced the checkpoint

    def __deepcopy__(self, memo: Any) -> "Origin":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A checkpoint holds paths, and perhaps a token."""
        return Origin, (self.saves_packed, self.source, self.unused)

    def with_unused(
        self, tensors: Iterable[tuple[str, Tensor]], out: str | os.PathLike[str]
    ) -> Iterator[tuple[str, Tensor]]:
        """`tensors`, and after them the unused ones, to be saved in `out`. A warning names any that cannot be kept."""
        replaces = self.checkpoint and os.path.realpath(out) == os.path.realpath(self.checkpoint.folder)
        left = dict.fromkeys(self.unused)
        for name, value in tensors:
            left.pop(name, None)
            yield name, value
        cause = "this model cannot carry them"
        for name in list(left) if self.checkpoint else ():
            try:
                value = self.held[name] if name in self.held else self.checkpoint.read(name)  # type: ignore[union-attr]
            except BitfoldError as error:
                cause = str(error).rstrip(".")
                break
            if replaces:
                self.held[name] = value
            del left[name]
            yield name, value
        if left:
            log.warning(
                "Left out, from the tensors of the source that the model ignores: %s (%s).", brief([*left]), cause
            )


def change(model: nn.Module, **facts: Any) -> None:
    vars(model)["_bitfold_origin"] = replace(origin_of(model), **facts)


def remember(model: nn.Module, checkpoint: Checkpoint, unused: Collection[str], whole: bool) -> None:
    kept = checkpoint if unused and whole else None
    change(model, source=checkpoint.origin(), unused=tuple(sorted(unused)), checkpoint=kept)


@stable
def wrap_stored_packs(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Trainer resumes by reading the weight files that the model wrote, in which a pack is a run of bytes."""
    for name, weight in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        if name in state and state[name].dtype == torch.uint8 and state[name].dim() == 1 < weight.dim():
            state[name] = PackedTensor.from_blob(state[name], weight.shape)


def origin_of(model: nn.Module) -> Origin:
    return vars(model).get("_bitfold_origin", Origin())
