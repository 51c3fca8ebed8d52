"""Puts Bitfold's loading around SGLang's default loader."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.utils import is_hip
from torch import nn

from bitfold.integrations.serving import workspace
from bitfold.integrations.serving.hooks import wrap
from bitfold.integrations.serving.loading import load
from bitfold.integrations.serving.reading import Reader
from bitfold.integrations.serving.settings import METHOD
from bitfold.integrations.sglang import ENGINE
from bitfold.integrations.sglang.methods import Table

_log = logging.getLogger("bitfold")


def prepare() -> None:
    model, run, lora, device = context.get_model(), context.get_exec(), context.get_lora(), context.get_device().device
    ENGINE.refuse(
        {
            f"--device {device}": device not in ("cuda", "cpu"),
            "ROCm": is_hip(),
            f"--load-format {model.load_format}": model.load_format not in ("auto", "safetensors", "mistral"),
            "--startup-weight-load-mode overlap": model.is_startup_weight_load_overlap,
            "--weight-cache-mode": model.weight_cache_mode != "off",
            "--enable-lora": lora.enable_lora or lora.lora_paths,
            "--cpu-offload-gb": run.offload.cpu_offload_gb,
            "--offload-group-size": run.offload.offload_group_size > 0,
            "--enable-memory-saver": run.features.enable_memory_saver,
            "--enable-fp32-lm-head": run.features.enable_fp32_lm_head,
            "--enable-deterministic-inference": run.deterministic.enable_deterministic_inference,
            "--moe-a2a-backend": run.moe.moe_a2a_backend != "none",
            "--enable-eplb": run.moe.enable_eplb,
            "--enable-paged-experts": run.moe.enable_paged_experts,
            "--kt-weight-path": run.moe.kt_weight_path,
        }
    )
    wrap(DefaultModelLoader, "load_weights", _load_weights)


def _load_weights(
    original: Callable[..., nn.Module], loader: Any, *, model: nn.Module, model_config: Any, device_config: Any
) -> nn.Module:
    if model_config.quantization != METHOD:
        return original(loader, model=model, model_config=model_config, device_config=device_config)
    ENGINE.refuse({"a packed draft model (see --speculative-draft-model-quantization)": model_config.is_draft_model})
    config, device = loader.model_quant_config(model_config), torch.device(device_config.device)
    for layer in model.modules():
        if type(getattr(layer, "quant_method", None)) is UnquantizedEmbeddingMethod:
            Table().adopt(layer, device)

    with set_default_torch_dtype(model_config.dtype):
        with load(model, device, config.options, _log) as reader:
            loader._get_weights_iterator = lambda source: _read(loader, source, reader, config.packed_folder)
            loader.load_weights_only(model, loader._get_all_weights(model_config, model), device)
        loader.postprocess_weights(model, device)

    schedule = context.get_schedule()
    chunk = schedule.chunked_prefill_size or -1
    tokens = chunk if chunk > 0 else max(schedule.max_prefill_tokens, model_config.context_len)
    workspace.reserve(model, device, tokens, _log, profiled=False)
    wrap(ModelRunner, "alloc_memory_pool", workspace.release_after)
    return model.eval()


def _read(loader: Any, source: Any, reader: Reader, packed_folder: bool) -> Iterator[tuple[str, torch.Tensor]]:
    if packed_folder:
        tensors = reader.packed(source.model_or_path, source.revision, loader.load_config.download_dir)
    else:
        _, files, _ = loader._prepare_weights(
            source.model_or_path, source.revision, False, source.allow_patterns_overrides, source.safetensors_index_file
        )
        tensors = reader.plain(files)
    return ((source.prefix + name, tensor) for name, tensor in tensors)
