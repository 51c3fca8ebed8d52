"""`save_pretrained`."""

import copy
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from bitfold._core import torch_compat
from bitfold.errors import ArgumentError
from bitfold.integrations import publishing
from bitfold.integrations.origin import origin_of
from bitfold.integrations.savers import unpacked
from bitfold.nn.adapters import has_adapters
from bitfold.nn.summary import resting
from bitfold.tensor import PackedTensor, standalone

_OWN_CODE = "transformers_modules."  # where a checkpoint's own Python files are imported


def save_pretrained(model: Any, path: str | os.PathLike[str]) -> None:
    """Writes a transformers model as a packed folder, with its checkpoint's tensor names. Save the tokenizer too."""
    model = torch_compat.uncompiled(model)
    if not isinstance(model, PreTrainedModel) and not hasattr(model, "peft_config"):
        raise ArgumentError(f"save_pretrained takes a transformers model, not a {type(model).__name__}.")
    if not isinstance(model, PreTrainedModel) or has_adapters(model):
        raise ArgumentError(
            "The model has PEFT adapters. Save those with model.save_pretrained, or call merge_and_unload first."
        )
    _save_packed(model, _held_once(model), path)


def _save_packed(model: Any, state: dict[str, Tensor], path: str | os.PathLike[str], **how: Any) -> None:
    def write_configs(folder: Path) -> None:
        config = copy.deepcopy(model.config)
        has_bf16 = any(value.dtype == torch.bfloat16 for value in state.values())
        config.architectures, config.dtype = [type(model).__name__], torch.bfloat16 if has_bf16 else model.dtype
        config.save_pretrained(folder)
        if type(model).__module__.startswith(_OWN_CODE):
            custom_object_save(model, folder)
        if model.can_generate():
            # Its own `save_pretrained` refuses settings that many published models have.
            model.generation_config.to_json_file(folder / "generation_config.json", use_diff=True)

    publishing.save(model, _source_tensors(model, state), path, write_configs, **how)


def save_as_host(own: Callable[..., Any], model: Any, options: dict[str, Any]) -> Any:
    """`model.save_pretrained`: a packed folder if transformers loaded the model, and otherwise ordinary bf16 files."""
    if getattr(model, "_hf_peft_config_loaded", False):  # it saves only the adapter
        return own(model, **options)
    state = options.get("state_dict") or _held_once(model)
    if not origin_of(model).saves_packed or has_adapters(model):
        return own(model, **options | {"state_dict": unpacked(state)})
    return publishing.save_as_host(partial(_save_packed, model, state), "model", options)


def _held_once(model: Any) -> dict[str, Tensor]:
    tensors, seen = {}, set()
    tied = model.all_tied_weights_keys
    state = model.state_dict(keep_vars=True)
    for name in sorted(state, key=lambda name: name in tied):
        path, _, local = name.rpartition(".")
        value = resting(model.get_submodule(path), local, state[name]) if state[name].is_meta else state[name]
        identity = value.device, value.data_ptr(), value.shape
        if not (name in tied and identity in seen) and name not in (model._keys_to_ignore_on_save or ()):
            tensors[name] = value.detach()
        seen.add(identity)
    return tensors


def _source_tensors(model: Any, state: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Undoes the loader's renaming and stacking. That unpacks, so it is done on the host, a layer at a time."""
    layers: dict[str, dict[str, Tensor]] = {}
    for name, value in state.items():
        layer = re.match(r".*?\.\d+\.", name)
        layers.setdefault(layer.group() if layer else "", {})[name] = value
    for layer_tensors in layers.values():
        on_host = {name: value.cpu() for name, value in layer_tensors.items()}
        for name, value in revert_weight_conversion(model, on_host).items():
            yield name, standalone(value) if isinstance(value, PackedTensor) else value
