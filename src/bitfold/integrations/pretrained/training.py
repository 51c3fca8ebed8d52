"""Stops an optimizer that would train only the norms of a model whose other weights were frozen by packing.

The hosts' own check is made as a `Trainer` is built, so it refuses evaluation too, and misses a wrapped model.
"""

import weakref
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from bitfold._core.tensor.packed import PackedTensor
from bitfold._pickles import stable
from bitfold.errors import ArgumentError
from bitfold.integrations.modules.peft import has_adapters

_watched: weakref.WeakSet["Frozen"] = weakref.WeakSet()
_passed: weakref.WeakSet[Optimizer] = weakref.WeakSet()


@stable
class Frozen:
    """Whoever trains only an adapter, a head or the biases freezes the norms that the model had when it was packed."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = model._modules  # and not the model, which holds this
        body = getattr(model, "base_model", model).named_parameters()
        self.__setstate__({"norms": [each for name, each in body if each.dim() == 1 and not name.endswith("bias")]})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _watched.add(self)

    def is_missed_by(self, trained: set[int]) -> bool:
        if not any(id(norm) in trained and norm.requires_grad for norm in self.norms):  # type: ignore[attr-defined]
            return False
        model = nn.ModuleList(self.layers.values())  # type: ignore[arg-type]
        packed = [weight.requires_grad for weight in model.parameters() if isinstance(weight, PackedTensor)]
        return bool(packed) and not any(packed) and not has_adapters(model)


def _check(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or optimizer in _passed:
        return
    trained = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if any(model.is_missed_by(trained) for model in list(_watched)):
        raise ArgumentError(
            "The model's packed weights are frozen, so this would train only the rest, such as its norms. Add a PEFT "
            "adapter, or to train every weight call model.dequantize() first, or model.requires_grad_(), which keeps "
            "them packed and packs them anew at every step."
        )
    _passed.add(optimizer)


register_optimizer_step_pre_hook(_check)
