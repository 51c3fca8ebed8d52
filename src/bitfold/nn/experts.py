"""Mixtures of experts, in the form that transformers gives them: one module with a 3-D weight for each projection."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.tensor import PackedTensor, grouped_linear

_FLAGS = ("has_gate", "has_bias", "is_transposed")


def projections(module: nn.Module) -> tuple[str, ...]:
    """The names of the module's two weights, or nothing if it is not such a mixture."""
    if not all(isinstance(getattr(module, flag, None), bool) for flag in _FLAGS):
        return ()
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    weights = [module._parameters.get(name) for name in names]
    return names if all(weight is not None and weight.dim() == 3 for weight in weights) else ()


class PackedExperts(nn.Module):
    """Put in front of the module's own class, whose gate, activation and norm it goes on using."""

    host: type[nn.Module]

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        up = "gate_up_proj" if self.has_gate else "up_proj"
        routing = [*args, *kwargs.values()]
        packed = isinstance(getattr(self, up), PackedTensor) and isinstance(self.down_proj, PackedTensor)
        if not packed or len(routing) != 2:
            return super().forward(hidden_states, *args, **kwargs)
        ids, weights = reversed(routing) if routing[0].is_floating_point() else routing
        inner = self._project(hidden_states, up, ids).flatten(0, -2)
        inner = self._apply_gate(inner) if self.has_gate else self.act_fn(inner)
        outputs = self._project(inner, "down_proj", ids.flatten())
        if getattr(self, "has_post_expert_norm", False):
            outputs = self._apply_post_expert_norm(outputs, ids.flatten())
        return (outputs.unflatten(0, ids.shape) * weights.unsqueeze(-1)).sum(-2).to(hidden_states.dtype)

    def _project(self: Any, x: Tensor, name: str, ids: Tensor) -> Tensor:
        weight = getattr(self, name)
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        weight = weight.transpose(1, 2) if self.is_transposed else weight
        return grouped_linear(x.to(torch.bfloat16), weight, ids, bias)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.host,), self.__getstate__()


@cache
def _packed_class(host: type[nn.Module]) -> type[nn.Module]:
    # The name stays, since device maps and adapters find modules by it.
    return type(host.__name__, (PackedExperts, host), {"host": host})


def _blank(host: type[nn.Module]) -> nn.Module:
    return object.__new__(_packed_class(host))


def adopt(module: nn.Module) -> None:
    if not isinstance(module, PackedExperts):
        module.__class__ = _packed_class(type(module))
