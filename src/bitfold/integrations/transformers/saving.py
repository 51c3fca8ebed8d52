"""`save_pretrained`."""

import copy
import os
import re
from collections.abc import Iterator
from functools import wraps
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from bitfold import checkpoint
from bitfold.errors import ArgumentError
from bitfold.nn import summarize
from bitfold.nn.summary import resting
from bitfold.tensor import PackedTensor, standalone

_OWN_CODE = "transformers_modules."  # where a checkpoint's own Python files are imported


def save_pretrained(model: Any, path: str | os.PathLike[str]) -> None:
    """Writes a transformers model as a packed folder, with its checkpoint's tensor names. Save the tokenizer too."""
    model = getattr(model, "_orig_mod", model)  # under torch.compile
    if not isinstance(model, PreTrainedModel) and not hasattr(model, "peft_config"):
        raise ArgumentError(f"save_pretrained takes a transformers model, not a {type(model).__name__}.")
    if not isinstance(model, PreTrainedModel) or any(hasattr(module, "base_layer") for module in model.modules()):
        raise ArgumentError(
            "The model has PEFT adapters. Save those with model.save_pretrained, or call merge_and_unload first."
        )

    def write_configs(folder: Path) -> None:
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], "bfloat16"
        config.save_pretrained(folder)
        if type(model).__module__.startswith(_OWN_CODE):
            custom_object_save(model, folder)
        if model.can_generate():
            # Its own `save_pretrained` refuses settings that many published models have.
            model.generation_config.to_json_file(folder / "generation_config.json", use_diff=True)

    layout = summarize(model).layout_to_save
    checkpoint.save(path, _source_tensors(model), write_configs, layout=layout)


def members(host: Any) -> dict[str, Any]:
    """Lets transformers' own `model.save_pretrained` go on writing an ordinary bf16 checkpoint."""

    @wraps(host.save_pretrained)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) < 3 and not getattr(self, "_hf_peft_config_loaded", False):  # else it saves only adapters
            state = kwargs.get("state_dict") or _held_once(self)
            kwargs["state_dict"] = {
                name: value.cpu().unpack() if isinstance(value, PackedTensor) else value  # type: ignore[attr-defined]
                for name, value in state.items()
            }
        return host.save_pretrained(self, *args, **kwargs)

    return {"save_pretrained": save_pretrained}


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


def _source_tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Undoes the loader's renaming and stacking. That unpacks, so it is done on the host, a layer at a time."""
    layers: dict[str, dict[str, Tensor]] = {}
    for name, value in _held_once(model).items():
        layer = re.match(r".*?\.\d+\.", name)
        layers.setdefault(layer.group() if layer else "", {})[name] = value
    for layer_tensors in layers.values():
        on_host = {name: value.cpu() for name, value in layer_tensors.items()}
        for name, value in revert_weight_conversion(model, on_host).items():
            yield name, standalone(value) if isinstance(value, PackedTensor) else value
