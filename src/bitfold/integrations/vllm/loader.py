"""Puts Bitfold's loading around vLLM's default loader."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.config import CompilationMode, get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from bitfold.integrations.serving import workspace
from bitfold.integrations.serving.config import Config
from bitfold.integrations.serving.hooks import wrap
from bitfold.integrations.serving.loading import load
from bitfold.integrations.serving.reading import Reader
from bitfold.integrations.serving.settings import METHOD
from bitfold.integrations.vllm import ENGINE
from bitfold.integrations.vllm.methods import Dense, ExpertsOnBf16

_log = init_logger("vllm.bitfold")  # vLLM prints only the loggers under its own


def prepare(config: Config) -> None:
    vllm = get_current_vllm_config()
    model, exact = vllm.model_config, config.options.exact
    draft = vllm.speculative_config and vllm.speculative_config.draft_model_config
    load_format, offload = vllm.load_config.load_format, vllm.offload_config
    ENGINE.refuse(
        {
            f"the {current_platform.device_name} platform": not (
                current_platform.is_cuda() or current_platform.is_cpu()
            ),
            f"--load-format {load_format}": load_format not in ("auto", "hf", "safetensors", "mistral"),
            "--enable-lora": vllm.lora_config,
            "--cpu-offload-gb": offload.uva.cpu_offload_gb,
            "--offload-group-size": offload.prefetch.offload_group_size,
            "--enable-eplb": vllm.parallel_config.enable_eplb,
            "--enable-dbo": vllm.parallel_config.enable_dbo,
            "--quantization-config": model.quantization_config,
            "--weight-transfer-config": vllm.weight_transfer_config,
            "a packed draft model": draft and draft is not model and draft.quantization == METHOD,
            "a head_dtype other than bfloat16": model.runner_type == "generate" and model.head_dtype != model.dtype,
            "--linear-backend with exact mode": exact and vllm.kernel_config.linear_backend != "auto",
            "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        }
    )
    wrap(DefaultModelLoader, "load_weights", _load_weights)


def _load_weights(original: Callable[..., None], loader: Any, model: nn.Module, model_config: Any) -> None:
    if model_config.quantization != METHOD:
        return original(loader, model, model_config)
    vllm = get_current_vllm_config()
    config, device = vllm.quant_config, torch.device(vllm.device_config.device)
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if type(method) is UnquantizedEmbeddingMethod and Dense().adopt(layer, device):
            vars(layer)["use_fused_embedding"] = False
        # On a GPU the experts run inside one of vLLM's ops. On a CPU the compiler would trace the loan of bf16 weights.
        traced = device.type == "cpu" and vllm.compilation_config.mode != CompilationMode.NONE
        ENGINE.refuse({"exact experts on a CPU without --enforce-eager": traced and isinstance(method, ExpertsOnBf16)})

    with load(model, device, config.options, _log) as reader:
        loader._get_weights_iterator = lambda source: _read(loader, source, reader, config)
        original(loader, model, model_config)

    workspace.reserve(model, device, vllm.scheduler_config.max_num_batched_tokens, _log, profiled=True)
    worker = resolve_obj_by_qualname(vllm.parallel_config.worker_cls)
    wrap(worker, "determine_available_memory", workspace.release_after)


def _read(loader: Any, source: Any, reader: Reader, config: Config) -> Iterator[tuple[str, torch.Tensor]]:
    if config.packed_folder:
        tensors = reader.packed(source.model_or_path, source.revision, loader.load_config.download_dir)
    else:
        _, files, *_ = loader._prepare_weights(
            source.model_or_path, source.subfolder, source.revision, False, source.allow_patterns_overrides
        )
        tensors = reader.plain(files)
    loader.counter_before_loading_weights = time.perf_counter()
    return ((source.prefix + name, tensor) for name, tensor in tensors)
