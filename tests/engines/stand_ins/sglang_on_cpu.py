"""A platform on which SGLang uses its own plain-torch kernels, since its wheel has none compiled for a CPU."""

from functools import partial

import probe
import sglang_speculation
import torch


def platform():
    return "sglang_platform.PlainTorch"


def register():
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.layers.moe import fused_moe_native

    TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda backend: 1  # data parallelism pads its batches
    for name in ("all_gather_into_tensor", "reduce_scatter_tensor", "reduce_scatterv"):
        setattr(parallel_state, f"reg_{name}", _collective(parallel_state._groups, name))
    fused_moe_native.moe_forward_native = partial(_own_experts, fused_moe_native.moe_forward_native)
    sglang_speculation.register()
    # LoRA pins its host buffers, which needs a GPU's driver.
    torch.Tensor.pin_memory = lambda tensor: tensor
    for name in ("tensor", "zeros", "empty"):
        setattr(torch, name, _unpinned(getattr(torch, name)))
    probe.watch_sglang()


def _collective(groups, name):
    """SGLang registers these ops only for a GPU, though the methods behind them serve a CPU."""

    def call(*args, **named):
        *operands, group = *args, *named.values()
        getattr(groups[group](), f"_{name}")(*operands)

    return call


def _own_experts(forward, layer, x, chosen, config):
    """`forward` takes no -1 for an expert held elsewhere, and no expert twice. So it gets one choice at a time."""
    weights, ids = chosen.topk_weights, chosen.topk_ids
    if (ids >= 0).all():
        return forward(layer, x, chosen, config)
    choices = zip((weights * (ids >= 0)).split(1, dim=1), ids.clamp(min=0).split(1, dim=1), strict=True)
    return sum(forward(layer, x, (*choice, None), config) for choice in choices)


def _unpinned(make):
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)
