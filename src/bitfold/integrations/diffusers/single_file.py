"""`from_single_file` reads and converts a file before any quantizer exists, so a packed one is unpacked for it."""

from functools import wraps
from pathlib import Path
from typing import Any

from diffusers.loaders import single_file_utils

_read = single_file_utils.load_state_dict


@wraps(_read)
def load_state_dict(checkpoint_file: Any, *args: Any, **kwargs: Any) -> Any:
    from bitfold.checkpoint.finding import holds_packs, resolve

    state = _read(checkpoint_file, *args, **kwargs)  # a dict of diffusers' own kind, with the metadata
    if holds_packs(path := Path(checkpoint_file)):
        state.update(resolve(path).stream(decode=True))
    return state


single_file_utils.load_state_dict = load_state_dict
