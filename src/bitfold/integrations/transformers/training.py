"""Stops a `Trainer` that would change only the norms of a model whose packed weights are frozen."""

from functools import partial
from typing import Any

import torch
from torch import nn

from bitfold._pickles import stable
from bitfold.errors import ArgumentError
from bitfold.integrations.modules.peft import has_adapters
from bitfold.integrations.pretrained.members import Weak
from bitfold.tensor import PackedTensor


def _trains_only_the_rest(model: Any) -> bool:
    """An adapter freezes the whole base model, and so does someone who trains only a new head, or only biases."""
    packed = [weight.requires_grad for weight in model.parameters() if isinstance(weight, PackedTensor)]
    if not packed or any(packed) or has_adapters(model):
        return False
    return any(
        weight.requires_grad and not name.endswith("bias") for name, weight in model.base_model.named_parameters()
    )


@stable
def refuse_partial_training(model: Weak, called: nn.Module, args: Any) -> None:
    """`called` may be one of DataParallel's replicas, which list no parameters."""
    if called.training and torch.is_grad_enabled() and _trains_only_the_rest(model()):
        raise ArgumentError(
            f"The packed weights of this {type(called).__name__} are frozen, so Trainer would change only the rest, "
            "such as its norms. Add a PEFT adapter, or to train every weight call model.dequantize() first, or "
            "model.requires_grad_(), which keeps them packed and packs them anew at every step."
        )


def watch(model: Weak | None) -> None:
    if model and (found := model()) is not None and _trains_only_the_rest(found):
        found.register_forward_pre_hook(partial(refuse_partial_training, model))
