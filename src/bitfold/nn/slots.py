"""A module's weights, each with the places that hold it, and which of them may be packed."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from bitfold.config import SKIPPED, BitfoldConfig, reason_to_keep
from bitfold.nn import extensions
from bitfold.tensor import PackedTensor


def reason_to_skip(name: str, owner: nn.Module, weight: Tensor) -> str | None:
    """The rule for any tensor, and what a parameter's place in a module adds to it."""
    if reason := reason_to_keep(weight.dtype, weight.shape):
        return reason
    if type(weight) is not PackedTensor and (type(weight) is not nn.Parameter or weight.layout != torch.strided):
        return "a special kind of tensor"
    if any(word in name for word in extensions.adapter_words):
        return "an adapter's weight"
    if isinstance(owner, nn.RNNBase) or getattr(owner, "max_norm", None) is not None:
        return "rewritten by its module"
    return None


def mark_skipped(weight: Tensor) -> None:
    weight._bitfold_skipped = True  # type: ignore[attr-defined]


def reason_unpacked(name: str, owner: nn.Module, weight: Tensor) -> str | None:
    """Why a packed module's weight was not offered for packing."""
    return reason_to_skip(name, owner, weight) or (SKIPPED if hasattr(weight, "_bitfold_skipped") else None)


@dataclass(eq=False)
class Slot:
    """One weight, and every place that holds it: more than one if it is tied."""

    places: list[tuple[nn.Module, str]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    def get(self) -> Tensor:
        owner, name = self.places[0]
        return owner._parameters[name]  # type: ignore[return-value]

    def set(self, weight: Tensor, requires_grad: bool) -> None:
        parameter = nn.Parameter(weight, requires_grad)
        vars(parameter).update(extensions.parameter_marks)
        for owner, name in self.places:
            owner._parameters[name] = parameter

    def packable(self, config: BitfoldConfig) -> bool:
        places = zip(self.names, self.places, strict=True)
        return not any(config.skips(name) or reason_to_skip(name, owner, self.get()) for name, (owner, _) in places)

    def multiplied_transposed(self) -> bool:
        """Whether the module computes x W, with W as [..., inputs, outputs]."""
        return any(check(*self.places[0]) for check in extensions.transposed_weight_checks)


def slots(root: nn.Module) -> list[Slot]:
    found: dict[object, Slot] = {}
    for path, owner in root.named_modules():
        for name, weight in owner._parameters.items():
            if weight is None:
                continue
            # Distinct parameters over the same memory are tied as well.
            ordinary = type(weight) is nn.Parameter and weight.layout == torch.strided and weight.data_ptr()
            key = (weight.device, weight.data_ptr(), weight.shape, weight.stride()) if ordinary else id(weight)
            slot = found.setdefault(key, Slot())
            slot.places.append((owner, name))
            slot.names.append(f"{path}.{name}".lstrip("."))
    return list(found.values())
