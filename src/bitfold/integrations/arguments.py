"""Arguments that transformers' and diffusers' loaders take alike."""

from typing import Any

import torch

from bitfold.errors import ArgumentError


def pop_cast(options: dict[str, Any]) -> bool:
    """Takes `dtype`, under either of its names, out of `options`, and tells whether it asks for bf16 throughout."""
    legacy_dtype = options.pop("torch_dtype", None)
    if (dtype := options.pop("dtype", None) or legacy_dtype) not in (None, "auto", "bfloat16", torch.bfloat16):
        raise ArgumentError(f"A packed model is bf16, so it cannot be loaded as {dtype}. Leave dtype out.")
    return dtype not in (None, "auto")
