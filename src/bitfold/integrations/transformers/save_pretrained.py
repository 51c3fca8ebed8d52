"""A transformers model on its way out, through transformers' own `save_pretrained`."""

import copy
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from bitfold.checkpoint import guard, inventory
from bitfold.checkpoint.manifest import lists_a_pack
from bitfold.config import BitfoldConfig
from bitfold.integrations.patches.savers import unpacked
from bitfold.integrations.pretrained import saved_state
from bitfold.integrations.pretrained.origin import origin_of
from bitfold.integrations.pretrained.routing import has_packs, is_marked
from bitfold.integrations.transformers.method import TransformersQuantizer


def save_for_host(own: Callable[..., Any], model: Any, options: dict[str, Any]) -> Any:
    packed = saved_state.saves_packed(model)
    writer, folder = saved_state.stand_in(model, config=copy.deepcopy(model.config)), Path(options["save_directory"])
    if is_marked(vars(model).get("hf_quantizer")):
        del writer.hf_quantizer
    guard.put(writer.config, False)
    # Of a model with an adapter of its own, transformers saves only that.
    if not packed and (getattr(model, "_hf_peft_config_loaded", False) or not has_packs(model)):
        return own(writer, **options)
    if not model.should_save_on_this_rank(options.get("is_main_process", True)):
        return None
    state = _held_once(model, options.pop("state_dict", None) or saved_state.resting_state(model))
    if not packed:
        with saved_state.replacing(folder):
            return own(writer, state_dict=unpacked(state), **options)
    tensors = _source_tensors(model, state) if options.pop("save_original_format", True) else state.items()
    writer.hf_quantizer, writer._hf_peft_config_loaded = TransformersQuantizer(BitfoldConfig()), False
    writer.hf_quantizer.stored = saved_state.packed_form(model, tensors, folder)
    guard.put(writer.config, lists_a_pack(writer.hf_quantizer.stored[1]))
    if model.can_generate():  # Its own `save_pretrained` refuses settings that many published models have.
        write = partial(model.generation_config.to_json_file, folder / "generation_config.json", use_diff=True)
        writer.generation_config = SimpleNamespace(save_pretrained=lambda _: write())
    with saved_state.replacing(folder) as written:
        own(writer, save_original_format=False, **options)
    # One that is there may belong to another variant. The weights carry the same facts.
    if written and not (options.get("variant") or (folder / inventory.INVENTORY).exists()):
        weights = [name for name in written if name.endswith(".safetensors")]
        inventory.write(folder, origin_of(model).source | {"saved": True}, weights, [], [])
    return None


def _held_once(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drops what transformers would, since the manifest must list just what is written."""
    tensors, seen, tied = {}, set(), model.all_tied_weights_keys
    for name in sorted(state, key=lambda name: name in tied):
        identity = state[name].device, state[name].data_ptr(), state[name].shape
        if not (name in tied and identity in seen) and name not in (model._keys_to_ignore_on_save or ()):
            tensors[name] = state[name]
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
        yield from revert_weight_conversion(model, on_host).items()
