"""Lets the libraries that write state dicts take packed weights. Their files hold bf16, and open without Bitfold."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor

from bitfold._core.tensor.packed import PackedTensor


def unpacked(state: Any) -> Any:
    """A state dict with ordinary host tensors for its packed ones. Tied weights stay tied."""
    if not isinstance(state, dict) or not any(isinstance(value, PackedTensor) for value in state.values()):
        return state
    plain: dict[object, Tensor] = {}
    result = state.copy()
    for name, value in state.items():
        if isinstance(value, PackedTensor):
            if (identity := (value.data_ptr(), value.shape, value.stride())) not in plain:
                plain[identity] = value.detach().unpack().cpu()  # type: ignore[attr-defined]
            result[name] = plain[identity]
    return result


def unpacking(save: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(save)
    def save_unpacked(*args: Any, **kwargs: Any) -> Any:
        return save(*map(unpacked, args), **{name: unpacked(value) for name, value in kwargs.items()})

    return save_unpacked
