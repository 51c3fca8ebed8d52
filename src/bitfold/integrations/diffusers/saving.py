"""Writing a model or a pipeline as a packed folder."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
from torch import Tensor, nn

from bitfold._core import torch_compat
from bitfold.checkpoint import saving
from bitfold.errors import ArgumentError
from bitfold.integrations import publishing
from bitfold.integrations.origin import origin_of
from bitfold.integrations.savers import unpacked
from bitfold.nn.adapters import has_adapters
from bitfold.nn.summary import resting

_STEM = "diffusion_pytorch_model"

# The transformers integration's `save_pretrained`, for text encoders.
SaveEncoder = Callable[[Any, Path], None]


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, value in model.state_dict().items():
        path, _, local = name.rpartition(".")
        yield name, resting(model.get_submodule(path), local, value)


def _unpack_state(module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    state.update(unpacked(state))


def save_as_host(own: Callable[..., Any], model: Any, options: dict[str, Any]) -> Any:
    """`model.save_pretrained`: a packed folder if diffusers loaded the model, and otherwise ordinary bf16 files."""
    other_format = not options.get("safe_serialization", True) or options.get("use_flashpack")
    if origin_of(model).saves_packed and not other_format and not has_adapters(model):
        return publishing.save_as_host(partial(_save_model, model), _STEM, options)
    with model.register_state_dict_post_hook(_unpack_state):
        return own(model, **options)


def _save_model(model: Any, path: str | os.PathLike[str], stem: str = _STEM, **how: Any) -> None:
    if has_adapters(model):
        raise ArgumentError("The model has LoRA adapters. Call fuse_lora() and unload_lora_weights() first.")
    publishing.save(model, _tensors(model), path, model.save_config, stem=stem, **how)


def save(model: Any, path: str | os.PathLike[str], save_encoder: SaveEncoder) -> None:
    if isinstance(model, diffusers.ModelMixin):
        return _save_model(model, path)

    def write(folder: Path) -> None:
        for name, part in model.components.items():
            part = torch_compat.uncompiled(part)
            if isinstance(part, diffusers.ModelMixin):
                _save_model(part, folder / name)
            elif isinstance(part, nn.Module):
                save_encoder(part, folder / name)
            elif part is not None:
                part.save_pretrained(folder / name)
        model.save_config(folder)

    saving.save_components(path, write)
