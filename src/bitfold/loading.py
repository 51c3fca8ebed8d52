"""`from_pretrained` and `save_pretrained`, which hand a model to the integration of the library that it belongs to."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from bitfold._core import torch_compat
from bitfold.checkpoint import Checkpoint
from bitfold.checkpoint.atomic_output import staged
from bitfold.checkpoint.finding import check_opens, location
from bitfold.checkpoint.guard import is_for_diffusers
from bitfold.checkpoint.selection import PIPELINE_INDEX
from bitfold.config import BitfoldConfig
from bitfold.errors import ArgumentError
from bitfold.formats import choose_layout
from bitfold.integrations.pretrained import driver, offload, routing
from bitfold.integrations.pretrained.request import Request, take_arguments
from bitfold.integrations.transformers import adapters
from bitfold.integrations.transformers.from_pretrained import load
from bitfold.offloading import parse_size


def _is_diffusers_class(kind: object) -> bool:
    diffusers = sys.modules.get("diffusers")
    if not (diffusers and isinstance(kind, type)):
        return False
    return issubclass(kind, (diffusers.ModelMixin, diffusers.DiffusionPipeline))


def _is_for_diffusers(kind: object, checkpoint: Checkpoint) -> bool:
    return _is_diffusers_class(kind) or is_for_diffusers(checkpoint.config or {}) or PIPELINE_INDEX in checkpoint.files


def _check_offload(name: Any, config: BitfoldConfig, device: Any, budget: int, options: dict[str, Any]) -> None:
    """Whatever can be refused is, before any weight is downloaded."""
    if any(options.get(other) is not None for other in ("device_map", "max_memory")):
        raise ArgumentError("Give either gpu_memory, or device_map and max_memory, not both.")
    offload.require_gpu(device)
    dtype = "bfloat16" if take_arguments(dict(options)) else None
    where = location(options) | {"force_download": False}
    _, headers = adapters.resolve_base(name, where, variant=options.get("variant"), download=False, dtype=dtype)
    if _is_for_diffusers(options.get("model_class"), headers):
        raise ArgumentError('gpu_memory is for transformers. Pass device="cpu" and call enable_model_cpu_offload.')
    headers.require_unquantised()
    headers.require_bf16()
    offload.require_room(headers, budget, config.layout)


def _load(name: Any, config: BitfoldConfig, device: Any, gpu_memory: int | None, options: dict[str, Any]) -> Any:
    cast, kind, where = take_arguments(options), options.pop("model_class", None), location(options)
    if _is_diffusers_class(kind) and "config" in options:  # As in from_single_file, a subfolder is then the config's.
        where.pop("subfolder", None)
    adapter, checkpoint = adapters.resolve_base(name, where, variant=options.get("variant"))
    for done in where.keys() & {"revision", "subfolder", "force_download"}:
        del options[done]
    if not cast:
        checkpoint.require_bf16()
    request = Request(checkpoint, config, cast, device, gpu_memory)
    if _is_for_diffusers(kind, checkpoint):
        from bitfold.integrations.diffusers.from_pretrained import load as load_diffusers

        return load_diffusers(request, kind, load, **options)
    return load(request, kind, adapter, **options)


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    device: Any = "auto",
    *,
    gpu_memory: int | str | None = None,
    layout: str = "auto",
    exact: bool = False,
    merge: bool = True,
    verify: bool = False,
    skip: Sequence[str] = (),
    fast_generate: bool = True,
    save_packed: bool | None = None,
    quantization_config: BitfoldConfig | dict[str, Any] | None = None,
    **hf_kwargs: Any,
) -> Any:
    """Loads a transformers model, or a diffusers model or pipeline, packing one tensor at a time.

    `name_or_path` is a Hub id, a folder, a packed folder or one safetensors file. The settings are those of
    `BitfoldConfig`, which `quantization_config` may give instead. A packed folder's checksums are always checked.
    With `gpu_memory`, such as "20GB", the packs that would take more of the GPU stay in pinned host memory.
    Other arguments are the library's own, such as `revision`, `subfolder` and `device_map`.
    """
    flags = {"layout": layout, "exact": exact, "merge": merge, "verify": verify}
    config = BitfoldConfig.of(
        quantization_config, **flags, skip=skip, fast_generate=fast_generate, save_packed=save_packed
    )
    if not isinstance(name_or_path, str | os.PathLike):
        raise ArgumentError(f"Give a Hub id or a path, not a {type(name_or_path).__name__}. For a model, use compress.")
    if (budget := None if gpu_memory is None else parse_size(gpu_memory)) is not None:
        config = replace(config, layout=choose_layout(config.layout))
        _check_offload(name_or_path, config, device, budget, hf_kwargs)
    return driver.run(name_or_path, lambda: _load(name_or_path, config, device, budget, hf_kwargs))


def save_pretrained(model: Any, path: str | os.PathLike[str]) -> None:
    """Writes a transformers model, or a diffusers model or pipeline, as a packed folder. Nothing is replaced."""
    model = torch_compat.uncompiled(model)
    for_diffusers, out = _is_diffusers_class(type(model)), Path(path).expanduser()
    if not (for_diffusers or isinstance(model, PreTrainedModel)):
        raise ArgumentError(
            f"save_pretrained takes a transformers or diffusers model, not a {type(model).__name__}. Of a PEFT model, "
            "save the adapters with model.save_pretrained, or call merge_and_unload first."
        )
    ranks = torch.distributed
    if not for_diffusers and ranks.is_available() and ranks.is_initialized() and ranks.get_rank():
        return  # as in transformers
    with staged(out, beside_others=True) as folder:
        token = routing.always_packed.set(True)
        try:
            model.save_pretrained(str(folder))
        finally:
            routing.always_packed.reset(token)
        if all(info.dtype != "BF16" for info in check_opens(folder, out).all_tensors.values()):
            raise ArgumentError(
                f"{out} was not written: the model has no bf16 weights, and Bitfold packs and loads only such models. "
                "Cast it with .bfloat16(), which may round its weights, or save it as an ordinary checkpoint."
            )
