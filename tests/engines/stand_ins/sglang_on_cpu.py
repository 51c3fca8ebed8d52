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
    parallel_state.reg_reduce_scatterv = lambda *call: parallel_state._groups[call[-1]]()._reduce_scatterv(*call[:-1])
    sglang_speculation.register()
    # LoRA pins its host buffers, which needs a GPU's driver.
    torch.Tensor.pin_memory = lambda tensor: tensor
    for name in ("tensor", "zeros", "empty"):
        setattr(torch, name, _unpinned(getattr(torch, name)))
    probe.watch_sglang()


def _unpinned(make):
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)
