"""Loading a pipeline's folder, a model's folder, or a single-file checkpoint."""

import logging
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import nn

from bitfold.checkpoint import Checkpoint, CheckpointError, packing, resolve
from bitfold.checkpoint.files import read_json
from bitfold.checkpoint.finding import LOCATION_OPTIONS
from bitfold.checkpoint.guard import is_for_diffusers
from bitfold.checkpoint.selection import PIPELINE_INDEX, part_at_top
from bitfold.checkpoint.verifying import variant_of
from bitfold.errors import ArgumentError
from bitfold.integrations.arguments import pop_cast
from bitfold.integrations.diffusers.models import (
    Settings,
    fill,
    load_model,
    packer_for,
    too_little_memory,
    usual_dtype,
    with_layout,
)
from bitfold.integrations.dtypes import main_dtype
from bitfold.nn.packing import exhausted_memory

log = logging.getLogger("bitfold")

# The transformers integration's `load`, for text encoders.
LoadEncoder = Callable[..., Any]

_WHERE = (*LOCATION_OPTIONS, "variant")
_UNSUPPORTED = ("device_map", "max_memory")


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


def _fill_from_host(model: nn.Module, settings: Settings) -> None:
    if missing := [name for name, value in model.state_dict().items() if value.is_meta]:
        raise CheckpointError(f"The checkpoint lacks the tensor {missing[0]}, which {type(model).__name__} needs.")
    fill(packer_for(model, settings), lambda slot: slot.get().detach(), settings)


def _load_part(part: Checkpoint, kind: Any, settings: Settings, load_encoder: LoadEncoder) -> Any:
    if issubclass(kind, diffusers.ModelMixin):
        return load_model(part, kind, settings)
    dtype = usual_dtype(part, settings.cast)
    if dtype == torch.bfloat16 and kind.__module__.startswith("transformers."):
        options = {"dtype": dtype if settings.cast else None, "model_class": kind}
        return load_encoder(part, settings.config, settings.device, variant=variant_of(part), **options)
    # An encoder with nothing to pack, or one of diffusers' own, such as a safety checker.
    config = kind.config_class.from_dict(part.config or {})
    weights = dict(part.stream(decode=True, verify=settings.config.verify))
    model, info = kind.from_pretrained(None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True)
    if missing := sorted(info["missing_keys"]):
        raise CheckpointError(f"{part.name} lacks the tensor {missing[0]}, which {kind.__name__} needs.")
    del weights
    _fill_from_host(model, settings)
    return model


def _load_pipeline(
    checkpoint: Checkpoint, kind: Any, settings: Settings, load_encoder: LoadEncoder, options: Any
) -> Any:
    index = read_json(checkpoint.path(PIPELINE_INDEX))
    top, parts = part_at_top(index, checkpoint.config, checkpoint.components), {}
    for name, entry in index.items():
        if name in options or not isinstance(entry, list) or len(entry) != 2 or None in entry:
            continue
        if part := checkpoint if name == top else checkpoint.components.get(name):
            parts[name] = _load_part(part, _find_class(entry[0], entry[1], part), settings, load_encoder)
            if not settings.cast and (dtype := main_dtype(part)) != torch.bfloat16:
                log.warning("%s is %s, so neither packed nor changed. dtype=torch.bfloat16 would cast it.", name, dtype)
        elif _model_class(entry[0], entry[1]):
            raise CheckpointError(f"{checkpoint.name} has no weights for its {name}. Download them, or pass {name}=.")
    with checkpoint.readable_folder() as folder:
        pipeline = (kind or diffusers.DiffusionPipeline).from_pretrained(
            folder, use_safetensors=True, **parts, **options
        )
    pipeline.register_to_config(_name_or_path=checkpoint.name)
    return pipeline


def _load_single_file(checkpoint: Checkpoint, kind: Any, settings: Settings, options: Any) -> Any:
    """diffusers converts such a file as a whole, so it is unpacked on the host first."""
    if not hasattr(kind, "from_single_file"):
        raise ArgumentError(f"diffusers cannot load a {kind.__name__} from a single file. Give a folder with a config.")
    types = {info.dtype for info in checkpoint.tensors.values() if info.dtype.startswith("F")}
    if types and not settings.cast:
        raise ArgumentError(
            f"{checkpoint.name} has {' and '.join(sorted(types))} tensors, and diffusers casts a single file to one "
            "type. Pass dtype=torch.bfloat16 if that is fine."
        )
    if issubclass(kind, diffusers.ModelMixin):
        weights = dict(checkpoint.stream(decode=True, verify=settings.config.verify))
        model = kind.from_single_file(weights, dtype=torch.bfloat16, **options)
        del weights
        _fill_from_host(model, settings)
        return model
    if len(checkpoint.shards) != 1:
        raise CheckpointError(f"{checkpoint.name} is neither one file nor a folder with a {PIPELINE_INDEX}.")
    # A pipeline's loader takes only a path.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors") if checkpoint.packed else checkpoint.path(*checkpoint.shards)
        if checkpoint.packed:
            packing.unpack(checkpoint, path)
        pipeline = kind.from_single_file(str(path), dtype=torch.bfloat16, **options)
    for name, part in pipeline.components.items():
        if isinstance(part, nn.Module) and name not in options:
            _fill_from_host(part, settings)
    return pipeline


def _is_pipeline(checkpoint: Checkpoint, kind: Any) -> bool:
    """A pipeline whose one model lies at its top is that model's folder too, so the user may mean either."""
    if PIPELINE_INDEX not in checkpoint.files:
        return False
    if checkpoint.components:
        return True
    if checkpoint.named_file or (kind and not issubclass(kind, diffusers.DiffusionPipeline)):
        return False
    return bool(part_at_top(read_json(checkpoint.path(PIPELINE_INDEX)), checkpoint.config, ()))


def load(name: str | os.PathLike[str], settings: Settings, load_encoder: LoadEncoder, **options: Any) -> Any:
    for option in _UNSUPPORTED:
        if options.pop(option, None) is not None:
            raise ArgumentError(f'Diffusers models take no {option} here. To offload, load them with device="cpu".')
    if options.pop("allow_missing", None):
        raise ArgumentError("allow_missing is for transformers models. Load this one yourself, and call compress.")
    settings = replace(settings, cast=pop_cast(options))
    kind = options.pop("model_class", None)
    options.pop("use_safetensors", None)
    where = {option: options.pop(option) for option in _WHERE if option in options}
    if "config" in options and "subfolder" in where:  # As in diffusers' from_single_file, it is then the config's.
        options["subfolder"] = where.pop("subfolder")
    checkpoint = resolve(name, **where)
    if not settings.cast:
        checkpoint.require_bf16()
    settings = with_layout(settings, checkpoint)
    is_pipeline = _is_pipeline(checkpoint, kind)
    if kind and is_pipeline and not issubclass(kind, diffusers.DiffusionPipeline):
        raise ArgumentError(f"{checkpoint.name} is a whole pipeline. Name the subfolder of its {kind.__name__}.")
    if isinstance(options.get("config"), os.PathLike):
        options["config"] = os.fspath(options["config"])
    try:
        with torch.inference_mode(False), torch.no_grad():
            if is_pipeline:
                return _load_pipeline(checkpoint, kind, settings, load_encoder, options)
            config = checkpoint.config or {}
            if is_for_diffusers(config) and "config" not in options:
                kind = kind or _find_class("diffusers", config["_class_name"], checkpoint)
                if issubclass(kind, diffusers.ModelMixin):
                    return load_model(checkpoint, kind, settings, **options)
            if kind is None:
                raise ArgumentError(f"To load {checkpoint.name} with another config, give its model_class too.")
            access = {option: where[option] for option in ("token", "local_files_only") if option in where}
            return _load_single_file(checkpoint, kind, settings, access | options)
    except Exception as error:
        if not exhausted_memory(error):
            raise
    raise too_little_memory(checkpoint, settings)  # only now, once the traceback has let go of the half-loaded models
