"""Sends a host's `from_pretrained` through Bitfold if the caller asks for that, or if the weight files are packed.

A quantizer cannot do this: it exists only where a config has the mark, and is not told the call's arguments.
This is imported while a host is, so the rest of Bitfold waits until it is needed.
"""

import os
from collections.abc import Callable, Container
from functools import partial, wraps
from typing import Any

from bitfold.config import METHOD, method_of

# Takes the host's own method, the class, the name and the options.
Loader = Callable[[Callable[..., Any], Any, Any, dict[str, Any]], Any]


class Marked(Exception):
    """Raised by a quantizer that a config's mark has called up, so that the load starts again through Bitfold."""


def _holds_packs(name: Any, options: dict[str, Any]) -> bool:
    from bitfold.checkpoint.finding import holds_packs, location

    return isinstance(name, str | os.PathLike) and holds_packs(name, options.get("variant"), **location(options))


def route(model_class: Any, methods: Container[str], load: Loader) -> None:
    """`methods` are the host's quantization methods, without which no load can go through Bitfold."""
    own = model_class.from_pretrained.__func__

    @wraps(own)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        name = pretrained_model_name_or_path
        if METHOD not in methods:
            return own(cls, name, *args, **options)
        is_packed = partial(_holds_packs, name, options)
        if method_of(options.get("quantization_config")) != METHOD and not is_packed():
            # Files on the Hub show what they are only once the host has fetched them.
            try:
                model = own(cls, name, *args, **options)
                if not (options.get("ignore_mismatched_sizes") and is_packed()):
                    return model
                del model
            except Marked:
                pass
            except Exception:
                if not is_packed():
                    raise
        return load(lambda name, **options: own(cls, name, *args, **options), cls, name, options)

    model_class.from_pretrained = classmethod(from_pretrained)
