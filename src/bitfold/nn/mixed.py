"""Keeps a tensor in the type that its file had, such as an fp32 norm, in a model that computes in bf16.

The parameter stays as stored, and is saved as stored. Only a forward pass sees it cast.
"""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.nn import mixins


class _Calls(threading.local):
    depth = 0


_calls = _Calls()


def _enter(module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _calls.depth += 1


def _leave(module: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _calls.depth = max(_calls.depth - 1, 0)


def _members(host: type[nn.Module], name: str, stored: torch.dtype, computed: torch.dtype) -> dict[str, Any]:
    def read(self: nn.Module) -> Tensor | None:
        value = self._parameters[name] if name in self._parameters else self._buffers[name]
        running = torch.compiler.is_dynamo_compiling() or _calls.depth
        # After `model.float()` every weight has the stored type, and so have the activations.
        return value.to(computed) if running and value is not None and value.dtype == stored and self._mixed else value

    def _apply(self: Any, change: Any, recurse: bool = True) -> nn.Module:
        self._mixed = self._mixed and change(torch.empty(0, dtype=computed)).dtype == computed
        return host._apply(self, change, recurse)

    return {name: property(read), "_mixed": True, "_apply": _apply}


def cast_when_used(root: nn.Module, path: str, computed: torch.dtype) -> None:
    *steps, name = path.split(".")
    # Any module above the owner may read the tensor itself.
    for depth in range(len(steps) + 1):
        module = root.get_submodule(".".join(steps[:depth]))
        if _enter not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_enter)
            module.register_forward_hook(_leave, always_call=True)
    mixins.extend(module, _members, name, getattr(module, name).dtype, computed)
