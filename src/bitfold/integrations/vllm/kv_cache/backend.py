"""vLLM's attention back end for packed pages."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    max_decode_query_len,
)
from vllm.v1.attention.backends.registry import register_backend
from vllm.v1.kv_cache_layout import KVCacheLayout

from bitfold.errors import ArgumentError
from bitfold.integrations.vllm.kv_cache.steps import Layer, Step, Workspace
from bitfold.runtime.kv_pool import PAGE, Batch, Pool, Scoring, page_size

NAME = "BITFOLD"
LAYOUTS = (KVCacheLayout.LBHNC, KVCacheLayout.LBNHC)  # in both, a page is one run of bytes


class Backend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type:
        return Attention

    @staticmethod
    def get_builder_cls() -> type:
        return StepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGE]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return LAYOUTS

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return replace(spec, state_content_bytes=page_size(1, spec.head_size)[0] // PAGE)

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False  # it would leave the backstop behind

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False


register_backend(NAME, f"{__name__}.{Backend.__name__}")


class StepBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.reorder_batch_threshold = max_decode_query_len(vllm_config)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        # A CPU has no FlashAttention, so there prompts read the pages in place too.
        few = self.reorder_batch_threshold if self.device.type == "cuda" else common_attn_metadata.max_query_len
        return _step(common_attn_metadata, few)

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Step:
        return _step(common_attn_metadata, common_attn_metadata.max_query_len)

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """The kernel shares out its work by the lengths that it finds."""


def _step(common: Any, few: int) -> Step:
    if common.causal is not True:
        raise ArgumentError("This model's attention is not causal, which packed pages need. Pass --kv-cache bf16.")
    count, starts = common.num_reqs, common.query_start_loc
    batch = Batch(common.block_table_tensor[:count], common.seq_lens[:count], starts, common.max_query_len)
    spans = {sequence: found for sequence, found in (common.mm_req_doc_ranges or {}).items() if found}
    return Step(batch, common.slot_mapping, common.query_start_loc_cpu, common.seq_lens_cpu_upper_bound, few, spans)


class Attention(AttentionImpl):
    """Takes the place of the implementation that vLLM chose for a layer."""

    def __init__(self, layer: Any, scoring: Scoring, flash_version: int | None) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = layer.num_heads, layer.num_kv_heads, layer.head_size
        self.scale, self.kv_cache_dtype = scoring.scale, layer.kv_cache_dtype
        self._scoring, self._flash_version = scoring, flash_version
        self._writes = layer.kv_sharing_target_layer_name is None
        self._layer: Layer | None = None

    def bind(self, pool: Pool, workspace: Workspace) -> None:
        flash: Any = None
        if self._flash_version:
            from vllm.v1.attention.backends.fa_utils import flash_attn_varlen_func

            scale, _, cap, sinks = self._scoring
            settings = {"softmax_scale": scale, "softcap": cap, "s_aux": sinks, "fa_version": self._flash_version}
            flash = partial(flash_attn_varlen_func, **settings)
        self._layer = Layer(pool, self._scoring, workspace.pages(self.num_kv_heads, self.head_size), flash)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Any,
        value: Any,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        if attn_metadata is None or self._layer is None:  # vLLM is measuring memory
            return output.zero_()
        if self._writes and key is not None:
            self._layer.pool.write(attn_metadata.slots, key, value)
        attn_metadata.attend(self._layer, query, output)
        return output
