"""The methods of SGLang's linear layers, embeddings and experts."""

import logging
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.distributed.device_communicators import pynccl_allocator as symmetric
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner import MoeRunner
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod, UnquantizedLinearMethod

from bitfold.config import BitfoldConfig
from bitfold.integrations.serving.experts import ACTIVATIONS, UNPACKS_EXPERTS, UNUSUAL_EXPERTS, Experts, declare_like
from bitfold.integrations.serving.layers import DenseMethod, rearrange, unpacked, worth_packing

_READ_DIRECTLY = "q_b_proj wk wq_b weights_proj wkv wgate wkv_gate b_proj index_qk_proj kvqr *_expert_proj"


def choose(layer: Any, prefix: str, config: BitfoldConfig) -> Any:
    if isinstance(layer, LinearBase):
        if not worth_packing(layer, prefix, config, _READ_DIRECTLY):
            return UnquantizedLinearMethod()
        return DenseBesideSymmetricPool() if symmetric.is_symmetric_memory_enabled() else Dense()
    if isinstance(layer, FusedMoE) and not config.skips(prefix):
        moe = layer.moe_runner_config
        unusual = layer.with_bias or moe.no_combine or moe.gemm1_alpha or moe.gemm1_clamp_limit or moe.swiglu_limit
        if config.exact or unusual or moe.activation not in ACTIVATIONS:
            if not config.exact:
                _warn_of_unpacking()
            return ExpertsOnBf16(layer.use_flashinfer_trtllm_moe, layer.use_deep_gemm)
        # As with SGLang's own experts: on a CPU it is the model that applies the scale.
        scale = moe.routed_scaling_factor if torch.get_default_device().type == "cuda" else None
        kind = moe.activation, moe.is_gated, moe.apply_router_weight_on_input
        return FusedExperts(Experts(*kind, scale or 1.0, layer.moe_ep_size))
    return None


@cache
def _warn_of_unpacking() -> None:
    logging.getLogger("bitfold").warning(UNPACKS_EXPERTS.format(UNUSUAL_EXPERTS))


class Table(DenseMethod, LinearMethodBase):
    """Embeddings and heads, for which SGLang uses torch's product."""


class DraftTable(Table):
    """Once a draft is loaded, SGLang may put the target's weight here, packed or not, or some rows of it."""

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return F.linear(x, layer.weight, bias)

    def embedding(self, layer: Any, input_: torch.Tensor) -> torch.Tensor:
        return F.embedding(input_, layer.weight)


class Dense(DenseMethod, LinearMethodBase):
    plain = UnquantizedLinearMethod()

    def apply_into(
        self, layer: Any, x: torch.Tensor, output: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Some models give a row-parallel layer the buffer of their all-reduce."""
        return output.copy_(self.apply(layer, x, bias))


class DenseBesideSymmetricPool(Dense):
    """Every rank must allocate alike in NCCL's symmetric pool, and a product's workspace depends on its pack."""

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if (pool := symmetric.disable_symmetric_memory_context()) is None:
            return super().apply(layer, x, bias)
        try:
            y = super().apply(layer, x, bias)
        finally:
            symmetric.restore_symmetric_memory_context(pool)
        return y.clone()


class FusedExperts(FusedMoEMethodBase):
    def __init__(self, experts: Experts) -> None:
        self._experts = experts

    def create_weights(
        self, layer: Any, num_experts: int, hidden_size: int, intermediate_size_per_partition: int, **extra: Any
    ) -> None:
        self._experts.declare(layer, num_experts, hidden_size, intermediate_size_per_partition, **extra)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        # It never runs. Naming this back end makes the router give plain weights and local expert ids.
        self.runner = MoeRunner(MoeRunnerBackend.TRITON, moe_runner_config)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        chosen = dispatch_output.topk_output
        output = self._experts(layer, dispatch_output.hidden_states, chosen.topk_weights, chosen.topk_ids)
        return StandardCombineInput(hidden_states=output)


class ExpertsOnBf16(UnquantizedFusedMoEMethod):
    """SGLang's own kernels, on one layer's experts unpacked for the call."""

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        declare_like(layer, partial(super().create_weights, layer, **arguments))

    def process_weights_after_loading(self, layer: Any) -> None:
        rearrange(layer, super().process_weights_after_loading)

    @torch.compiler.disable
    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        with unpacked(layer):
            return super().apply(layer, dispatch_output)
