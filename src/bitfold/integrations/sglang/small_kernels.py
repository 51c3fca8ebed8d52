"""Puts Bitfold's norm and SiLU kernels between a layer's products, and SiLU into the product before it."""

from functools import partial
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from torch import Tensor, nn

from bitfold.integrations.serving import norm_and_silu
from bitfold.integrations.serving.layers import handles, marked

_PLAIN_MLPS = ("LlamaMLP", "Qwen2MLP")  # their subclasses may order the gate and up rows otherwise


class GatedProduct:
    """In place of an MLP's `DualGemm`, which is SGLang's own fusion of the same, for bf16 on Blackwell."""

    def can_run(self, x: object, layer: Any) -> bool:
        """Not for a layer that adapters wrap."""
        return norm_and_silu.is_matrix(x) and bool(marked(layer)) and not handles(layer)["weight"].rows % 16

    def __call__(self, x: Tensor, layer: Any) -> Tensor:
        return norm_and_silu.gated_product(x, handles(layer)["weight"])


def install(model: nn.Module, device: torch.device, exact: bool) -> None:
    if not norm_and_silu.are_faster(device, exact, context.get_parallel().tp_size):
        return
    module: Any
    for module in model.modules():
        if type(module).__name__ in _PLAIN_MLPS and hasattr(module, "dual_gemm") and marked(module.gate_up_proj):
            module.dual_gemm = GatedProduct()
        elif getattr(module, "_forward_method", None):
            continue  # the model has chosen a kernel
        elif type(module) is SiluAndMul:
            module._forward_method = partial(norm_and_silu.gate, module.forward_cuda)
        elif type(module) is RMSNorm and module.has_weight and module.variance_size_override is None:
            module._forward_method = partial(norm_and_silu.norm, module.forward_cuda, module)
