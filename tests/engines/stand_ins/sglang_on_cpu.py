"""A platform on which SGLang uses its own plain-torch kernels, since its wheel has none compiled for a CPU."""

import probe
import sglang_speculation
import torch


def platform():
    return "sglang_platform.PlainTorch"


def register():
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda backend: 1  # data parallelism pads its batches
    for name in ("all_gather_into_tensor", "reduce_scatter_tensor", "reduce_scatterv"):
        setattr(parallel_state, f"reg_{name}", _collective(parallel_state._groups, name))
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


def _unpinned(make):
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)
