"""Writing a model or a pipeline as a packed folder."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import diffusers
from bitfold.checkpoint import saving
from bitfold.errors import ArgumentError
from bitfold.nn import summarize
from bitfold.nn.summary import resting

# The transformers integration's `save_pretrained`, for text encoders.
SaveEncoder = Callable[[Any, Path], None]


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, value in model.state_dict().items():
        path, _, local = name.rpartition(".")
        yield name, resting(model.get_submodule(path), local, value)


def _save_model(model: Any, path: str | os.PathLike[str]) -> None:
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise ArgumentError("The model has LoRA adapters. Call fuse_lora() and unload_lora_weights() first.")
    layout = "fast" if summarize(model).layouts == {"fast"} else "compact"
    saving.save(path, _tensors(model), model.save_config, stem="diffusion_pytorch_model", layout=layout)


def save(model: Any, path: str | os.PathLike[str], save_encoder: SaveEncoder) -> None:
    if isinstance(model, diffusers.ModelMixin):
        return _save_model(model, path)

    def write(folder: Path) -> None:
        for name, part in model.components.items():
            part = getattr(part, "_orig_mod", part)  # under torch.compile
            if isinstance(part, diffusers.ModelMixin):
                _save_model(part, folder / name)
            elif isinstance(part, nn.Module):
                save_encoder(part, folder / name)
            elif part is not None:
                part.save_pretrained(folder / name)
        model.save_config(folder)

    saving.save_components(path, write)
