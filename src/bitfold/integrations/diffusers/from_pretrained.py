"""The two ways to load for diffusers: its own `from_pretrained`, and `bitfold.from_pretrained`."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from torch import nn
from transformers.modeling_utils import local_torch_dtype

from bitfold._core import native
from bitfold._core.devices import usable_device
from bitfold.checkpoint import Checkpoint, CheckpointError, resolve
from bitfold.checkpoint.files import read_json
from bitfold.checkpoint.finding import location, with_files
from bitfold.checkpoint.guard import CONFIG, is_for_diffusers
from bitfold.checkpoint.selection import PIPELINE_INDEX, part_at_top
from bitfold.checkpoint.verifying import variant_of
from bitfold.errors import ArgumentError, BitfoldError
from bitfold.integrations.diffusers.members import take_any_type
from bitfold.integrations.diffusers.method import current_load
from bitfold.integrations.pretrained.driver import Load
from bitfold.integrations.pretrained.placement import Placement, layout_on
from bitfold.integrations.pretrained.request import Request, requested
from bitfold.integrations.pretrained.routing import is_marked
from bitfold.nn.packer import Packer, hand_over

log = logging.getLogger("bitfold")

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_UNSUPPORTED = {
    **dict.fromkeys(["device_map", "max_memory"], 'To offload this one, load it with device="cpu"'),
    **dict.fromkeys(["allow_missing", "output_loading_info"], "Load this one with diffusers, and call compress"),
}


class ModelLoad(Load):
    def take_files(self, files: list[str]) -> None:
        self.checkpoint = with_files(self.checkpoint, files)

    def fill(self, model: Any) -> None:
        """diffusers' hook for each tensor comes too late: by then it has cast the tensor, and checked no checksum."""
        stored = {name: name for name in self.checkpoint.tensors}
        model._fix_state_dict_keys_on_load(stored)  # Old checkpoints name their attention layers differently.
        saved, buffers, plain = model.state_dict(), dict(model.named_buffers()), {}
        names = [name for name in [*buffers, *dict(model.named_parameters())] if name in saved]
        self.admit(model, {*names} - stored.keys(), buffers)
        names = [name for name in names if name in stored]
        place = Placement.choose(self.checkpoint, self.device, self.config.layout, None, None)
        self.begin(model, place, map(stored.__getitem__, names))
        for name in names:
            (value,) = self.reader.take([stored[name]])
            wanted = torch.float32 if {*name.split(".")} & {*(model._keep_in_fp32_modules or ())} else self.dtype
            wanted = wanted if value.is_floating_point() else value.dtype
            if (fitted := self.fitted(name, value, saved[name].shape, wanted)) is None:
                # diffusers leaves such a tensor as whatever its memory held.
                plain[name] = torch.zeros_like(saved[name], dtype=wanted, device=self.device)
            elif (unpacked := self.put(name, fitted)) is not None:
                plain[name] = unpacked
        model.load_state_dict(plain, strict=False, assign=True)
        self.admit(model, self.mismatched, self.mismatched)
        self.end(model)


def _on_device(request: Request, device: torch.device) -> Request:
    """Settles the layout too, once for all of a pipeline's parts, since they share the device."""
    room = native.free_bytes(device) * 2 // 3  # Activations need far more here than in a language model.
    layout = layout_on(device, room, request.checkpoint, request.config.layout)
    return request._replace(config=replace(request.config, layout=layout), device=device)


def load_for_host(own: Callable[..., Any], kind: Any, name: Any, options: dict[str, Any]) -> Any:
    dtype, load = options.get("dtype") or options.get("torch_dtype"), None
    if request := requested(name, location(options), options):
        # Bitfold places the weights, so diffusers is left believing that they go to the host.
        load = ModelLoad(_on_device(request, _one_device(options.pop("device_map", None))))
        load.may_mismatch = options.get("ignore_mismatched_sizes")
        options |= {"dtype": load.dtype, "low_cpu_mem_usage": True}
        if not read_json(load.checkpoint.path(CONFIG)).get("quantization_config"):
            options["quantization_config"] = load.config
    token = current_load.set(load or False)
    try:
        result = own(name, **options)
    except OSError as error:  # diffusers 0.43 puts its own in place of the one that names a damaged tensor
        if load and not isinstance(error, BitfoldError):
            load.checkpoint.check_unused(load.checkpoint.tensors, False)
        raise
    finally:
        current_load.reset(token)
    model = result[0] if isinstance(result, tuple) else result
    if load and options.get("output_loading_info"):
        result[1]["mismatched_keys"] = [*load.mismatched.values()]
    if not load and is_marked(vars(model).get("hf_quantizer")):
        del model.hf_quantizer
    if dtype != torch.bfloat16 and (Path(name).parent / PIPELINE_INDEX).exists():
        with suppress(BitfoldError):
            take_any_type(model, resolve(Path(name).parent))
    return result


def _one_device(device_map: Any) -> torch.device:
    places = device_map.values() if isinstance(device_map, dict) else ["cpu" if device_map is None else device_map]
    if len(devices := {usable_device("auto" if place in _STRATEGIES else place) for place in places}) != 1:
        raise ArgumentError("A packed diffusers model lies on one device. To offload, call enable_model_cpu_offload().")
    return devices.pop()


def _model_class(library: object, name: object) -> Any:
    """Looks only in diffusers and transformers, so that a file cannot have any other module imported."""
    homes = {"diffusers": diffusers, "transformers": transformers}
    home = homes.get(str(library)) or getattr(diffusers.pipelines, str(library), None)
    found = getattr(home, str(name), None)
    bases = diffusers.ModelMixin, transformers.PreTrainedModel
    return found if isinstance(found, type) and issubclass(found, bases) else None


def _find_class(library: object, name: object, checkpoint: Checkpoint) -> Any:
    if not (found := _model_class(library, name)):
        raise CheckpointError(
            f"{checkpoint.name} needs the model class {name!r} of {library!r}, which is not installed. Upgrade "
            "diffusers and transformers, or load the model yourself and call bitfold.compress."
        )
    return found


def _load_model(request: Request, kind: Any, load_encoder: Callable[..., Any], /, **overrides: Any) -> Any:
    """diffusers' own loader would find only files with its names, and only a config without a BOM."""
    checkpoint, config = request.checkpoint, request.checkpoint.config or {}
    if not issubclass(kind, diffusers.ModelMixin):
        # The config is read by its class, as AutoConfig does not know diffusers' own, such as a safety checker's.
        return load_encoder(request, kind, config=kind.config_class.from_dict(config), variant=variant_of(checkpoint))
    load = ModelLoad(request)
    load.may_mismatch = overrides.pop("ignore_mismatched_sizes", False)
    with local_torch_dtype(load.dtype), init_empty_weights(include_buffers=False):
        model = kind.from_config(config, **overrides)
    load.fill(model)
    if unread := load.reader.unread:
        log.warning("%s does not use %d tensors, such as %r.", kind.__name__, len(unread), min(unread))
    model.register_to_config(_name_or_path=checkpoint.name)
    return model.eval()


def _load_pipeline(request: Request, kind: Any, load_encoder: Callable[..., Any], options: dict[str, Any]) -> Any:
    checkpoint = request.checkpoint
    if not issubclass(kind, diffusers.DiffusionPipeline):
        raise ArgumentError(f"{checkpoint.name} is a whole pipeline. Name the subfolder of its {kind.__name__}.")
    index = read_json(checkpoint.path(PIPELINE_INDEX))
    top = part_at_top(index, checkpoint.config, checkpoint.components)
    for name, entry in index.items():
        if name in options or not isinstance(entry, list) or len(entry) != 2 or None in entry:
            continue
        if part := checkpoint if name == top else checkpoint.components.get(name):
            part_class = _find_class(entry[0], entry[1], part)
            options[name] = _load_model(request._replace(checkpoint=part), part_class, load_encoder)
            if not request.cast:
                take_any_type(options[name], checkpoint)
        elif _model_class(entry[0], entry[1]):
            raise CheckpointError(f"{checkpoint.name} has no weights for its {name}. Download them, or pass {name}=.")
    with checkpoint.readable_folder() as folder:
        pipeline = kind.from_pretrained(folder, use_safetensors=True, **options)
    pipeline.register_to_config(_name_or_path=checkpoint.name)
    return pipeline


def _load_single_file(request: Request, kind: Any, options: dict[str, Any]) -> Any:
    """diffusers converts such a file as a whole, so it is unpacked on the host first."""
    checkpoint, config, cast, device, _ = request
    if not hasattr(kind, "from_single_file"):
        raise ArgumentError(f"To load {checkpoint.name} this way, give a model_class that has from_single_file.")
    checkpoint.require_unquantised()
    if not cast and (types := {info.dtype for info in checkpoint.tensors.values() if info.dtype.startswith("F")}):
        raise ArgumentError(
            f"{checkpoint.name} has {' and '.join(sorted(types))} tensors, and diffusers casts a single file to one "
            "type. Pass dtype=torch.bfloat16 if that is fine."
        )
    if issubclass(kind, diffusers.ModelMixin):
        source: Any = dict(checkpoint.stream(decode=True, verify=config.verify))
    elif len(checkpoint.shards) == 1:
        source = str(checkpoint.path(*checkpoint.shards))
        checkpoint.check_unused(checkpoint.tensors if config.verify else (), True)
    else:
        raise CheckpointError(f"{checkpoint.name} is neither one file nor a folder with a {PIPELINE_INDEX}.")
    loaded = kind.from_single_file(source, dtype=torch.bfloat16, **options)
    del source
    for name, part in getattr(loaded, "components", {"": loaded}).items():
        if isinstance(part, nn.Module) and name not in options:
            if missing := [name for name, value in part.state_dict().items() if value.is_meta]:
                raise CheckpointError(f"{checkpoint.name} lacks the tensor {missing[0]} of {type(part).__name__}.")
            Packer(part, config, lambda slot: device).fill()
            hand_over(part.to(device), config)
    return loaded


def load(request: Request, kind: Any, load_encoder: Callable[..., Any], /, **options: Any) -> Any:
    """`load_encoder` is the transformers integration's `load`."""
    for option, remedy in _UNSUPPORTED.items():
        if options.pop(option, None) not in (None, False, [], ()):
            raise ArgumentError(f"{option} is for transformers models here. {remedy}.")
    options = {name: value for name, value in options.items() if name not in ("use_safetensors", "variant")}
    request, checkpoint = _on_device(request, usable_device(request.device)), request.checkpoint
    # A pipeline whose one model lies at its top is that model's folder too, so the user may mean either.
    one_model = checkpoint.named_file or (kind and not issubclass(kind, diffusers.DiffusionPipeline))
    if PIPELINE_INDEX in checkpoint.files and (checkpoint.components or not one_model):
        return _load_pipeline(request, kind or diffusers.DiffusionPipeline, load_encoder, options)
    if is_for_diffusers(stored := checkpoint.config or {}) and "config" not in options:
        kind = kind or _find_class("diffusers", stored["_class_name"], checkpoint)
        if issubclass(kind, diffusers.ModelMixin):
            return _load_model(request, kind, load_encoder, **options)
    if isinstance(options.get("config"), os.PathLike):
        options["config"] = os.fspath(options["config"])
    return _load_single_file(request, kind, options)
