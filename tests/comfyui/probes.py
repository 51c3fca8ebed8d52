"""Custom nodes that the tests need, and on a CPU a stand-in for the GPU. ComfyUI imports this file."""

import mmap
from types import SimpleNamespace
from unittest import mock

import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.model_prefetch
import comfy.ops
import comfy_aimdo.host_buffer
import comfy_aimdo.model_mmap
import comfy_aimdo.model_vbar
import comfy_aimdo.torch
import numpy as np
import torch
from comfy.cli_args import args as flags
from comfy.patcher_extension import WrappersMP
from comfy.quant_ops import QuantizedTensor
from comfy_api.torch_helpers import set_torch_compile_wrapper

# No tensor reports this device, so ComfyUI transfers every weight to it, as it would to a GPU.
ELSEWHERE = torch.device("cpu", 0)
streamed = []  # the bytes of each transfer


class Slots:
    """comfy-aimdo's address space. Every third slot never becomes resident."""

    def __init__(self, *_):
        self.slots = []

    def alloc(self, size):
        self.slots.append(torch.empty(size, dtype=torch.uint8))
        return self, len(self.slots) - 1, size

    def fault(self, index, size):
        return b"resident" if index % 3 else None

    def loaded_size(self, *_):
        return 0

    prioritize = unpin = free_memory = loaded_size


class Mapping:
    def __init__(self, path):
        with open(path, "rb") as file:
            self.bytes = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def get(self):
        return self.bytes.ctypes.data

    def get_file_handle(self):
        return None

    bounce = get_file_handle


def stream_weights():
    cast = comfy.ops.cast_bias_weight

    def cast_from_elsewhere(layer, *args, **kwargs):
        if hasattr(layer, "_v") or not getattr(layer, "comfy_patched_weights", True):
            streamed.append(comfy.memory_management.vram_aligned_size(layer.weight))
            kwargs |= {"device": ELSEWHERE} if flags.cpu else {}
        return cast(layer, *args, **kwargs)

    comfy.ops.cast_bias_weight = cast_from_elsewhere


def pretend_dynamic_vram():
    """ComfyUI's own dynamic patcher and casts, over host memory."""
    comfy_aimdo.model_vbar.ModelVBAR = Slots
    comfy_aimdo.model_mmap.ModelMMAP = Mapping
    comfy_aimdo.host_buffer.HostBuffer = lambda *_: SimpleNamespace(size=0)
    comfy_aimdo.torch.aimdo_to_tensor = lambda slot, device: slot[0].slots[slot[1]]
    comfy.model_management.is_device_cpu = lambda device: device == torch.device("cpu")
    for name in ("get_torch_device", "text_encoder_device", "vae_device"):
        setattr(comfy.model_management, name, lambda: ELSEWHERE)
    comfy.memory_management.aimdo_enabled = True
    comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic


def pretend_pinning():
    driver = SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda _: 0)
    torch.cuda.cudart = lambda: driver
    torch.Tensor.is_pinned = lambda tensor: tensor.data_ptr() in comfy.model_management.PINNED_MEMORY
    comfy.model_management.MAX_PINNED_MEMORY = 1 << 32


stream_weights()
if flags.cpu:
    pretend_pinning() if flags.disable_dynamic_vram else pretend_dynamic_vram()

NODE_CLASS_MAPPINGS = {}


def node(*outputs, **inputs):
    def register(function):
        members = {
            "INPUT_TYPES": staticmethod(lambda: {"required": {name: (kind, {}) for name, kind in inputs.items()}}),
            "RETURN_TYPES": outputs,
            "OUTPUT_NODE": not outputs,
            "FUNCTION": "run",
            "run": lambda self, **given: (function(**given),) if outputs else {"ui": {"facts": [function(**given)]}},
        }
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members)

    return register


@node("CONDITIONING", width="INT")
def ProbePrompt(width):
    random = torch.Generator().manual_seed(0)
    return [[torch.randn(1, 8, width, generator=random), {"pooled_output": torch.randn(1, 32, generator=random)}]]


@node("LATENT", conditioning="CONDITIONING")
def ProbeEncoded(conditioning):
    return {"samples": conditioning[0][0]}


@node("LATENT", image="IMAGE")
def ProbeDecoded(image):
    return {"samples": image}


@node("MODEL", model="MODEL", share="FLOAT")
def ProbeOffload(model, share):
    """A CPU always loads a model whole, so this pushes a share of it out again."""

    def prepare(proceed, patcher, *args, **kwargs):
        prepared = proceed(patcher, *args, **kwargs)
        patcher.partially_unload(patcher.offload_device, share * patcher.model_size())
        streamed.clear()
        return prepared

    model = model.clone()
    model.add_wrapper(WrappersMP.PREPARE_SAMPLING, prepare)
    return model


@node("MODEL", model="MODEL")
def ProbeCompile(model):
    """The stock node offers no back end that leaves the bits alone."""
    model = model.clone(disable_dynamic=True)
    set_torch_compile_wrapper(model, backend="eager")
    return model


@node("MODEL", model="MODEL")
def ProbeFused(model):
    from bitfold._core import ops

    def sample(proceed, *args, **kwargs):
        with mock.patch.object(ops, "product", wraps=ops.product) as product:
            samples = proceed(*args, **kwargs)
        model.set_attachments("fused", product.call_count)
        return samples

    model = model.clone()
    model.add_wrapper(WrappersMP.OUTER_SAMPLE, sample)
    return model


@node("LATENT", model="MODEL", graphs="BOOLEAN")
def ProbePrefetch(model, graphs):
    """Runs three layers as ComfyUI's language models run theirs: fetched ahead, and then replayed as CUDA graphs."""
    comfy.model_management.load_models_gpu([model])
    flux, device, prefetch = model.model.diffusion_model, model.load_device, comfy.model_prefetch
    layers = [flux.time_in.out_layer, flux.vector_in.out_layer, flux.guidance_in.out_layer]
    x, outputs = torch.ones(1, 256, dtype=torch.bfloat16, device=device), []
    for _ in range(5):
        queue = prefetch.make_prefetch_queue(layers, device, {"prefetch_dynamic_vbars": True})
        for layer in layers:
            layer._v_block = layer._v
            prefetch.prefetch_queue_pop(queue, device, layer, x.dtype, lambda f=layer: x.add_(f(x)), graphs)
        prefetch.prefetch_queue_pop(queue, device, None)
        outputs.append(x.float())
    assert [hasattr(layer, "_comfy_graph") for layer in layers] == [graphs] * 3
    return {"samples": torch.cat(outputs).cpu()}


@node(model="MODEL", after="LATENT")
def ProbeWrite(model, after):
    """Negates a weight twice, as a careless custom node might. Reports whether its bytes were pinned at each point."""
    weight = model.model.diffusion_model.single_blocks[0].linear1.weight
    before, pinned = weight._qdata, [weight.is_pinned()]
    for _ in range(2):
        weight[:] = -weight
        pinned.append(weight.is_pinned())
    return {"pinned": pinned, "left_pinned": before.is_pinned()}


@node(model="MODEL", after="LATENT")
def ProbeMemory(model, after):
    tensors = [*model.model.parameters(), *model.model.buffers()]
    packs = [each._qdata.untyped_storage() for each in tensors if isinstance(each, QuantizedTensor)]
    return {
        "mapped": sorted({hasattr(pack, "_comfy_tensor_file_slice") for pack in packs}),
        "reported": model.model_size(),
        "loaded": model.loaded_size(),
        "held": sum((each._qdata if isinstance(each, QuantizedTensor) else each).nbytes for each in tensors),
        "kinds": sorted({type(each).__name__ for each in tensors}),
        "streamed": sum(streamed),
        "fused": model.get_attachment("fused"),
        "from_fp16": model.get_attachment("bitfold.from_fp16"),
        "dynamic": model.is_dynamic(),
    }
