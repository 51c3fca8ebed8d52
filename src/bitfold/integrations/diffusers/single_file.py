"""`from_single_file` reads and converts a file before any quantizer exists, so a packed one is unpacked for it."""

from functools import wraps
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders import single_file_utils

_read = single_file_utils.load_state_dict


@wraps(_read)
def load_state_dict(checkpoint_file: Any, *args: Any, **kwargs: Any) -> Any:
    from bitfold.checkpoint.finding import holds_packs, resolve

    state = _read(checkpoint_file, *args, **kwargs)
    if holds_packs(path := Path(checkpoint_file)):
        state.update(resolve(path).stream(decode=True))
    return state


def widen(state: dict[str, Any]) -> dict[str, Any]:
    """Casts fp8 tensors, as diffusers does unless it has a quantizer."""
    from bitfold.checkpoint.model import refuse_scales

    if narrow := [name for name, value in state.items() if getattr(value, "dtype", None) == torch.float8_e4m3fn]:
        refuse_scales("The checkpoint", state)
        state.update({name: state[name].bfloat16() for name in narrow})
    return state


single_file_utils.load_state_dict = load_state_dict
