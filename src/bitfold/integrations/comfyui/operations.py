"""The layers that ComfyUI builds a model from. Only `Linear` differs from its own."""

from collections.abc import Callable, Iterator
from typing import Any

import comfy.float
import comfy.memory_management
import comfy.model_management
import comfy.ops
import comfy.utils
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

from bitfold.config import reason_to_keep
from bitfold.errors import ArgumentError
from bitfold.integrations.comfyui import fp16
from bitfold.integrations.comfyui.weight import PackedWeight, linear
from bitfold.tensor import PackedTensor, standalone

# Dynamic VRAM patches a layer of under 16 KiB with other arithmetic, so packing must not take one below that.
MOST_UNPACKED_BYTES = 32 * 1024


def _move_pin(old: Tensor, new: Tensor) -> None:
    """Bytes that were freed while pinned would leave the driver copying from their old pages."""
    if old.data_ptr() in comfy.model_management.PINNED_MEMORY and comfy.model_management.unpin_memory(old):
        comfy.model_management.pin_memory(new)


comfy.model_management.PINNING_ALLOWED_TYPES.add(PackedWeight.__name__)
PackedWeight.move_pin = _move_pin


def plain(tensor: Tensor) -> Tensor:
    if isinstance(tensor, PackedWeight):
        return tensor.dequantize()
    return tensor.unpack() if isinstance(tensor, PackedTensor) else tensor


def packable(value: Tensor) -> Tensor | None:
    """The matrix in bf16, if that loses nothing and it is large enough to pack."""
    if value.dim() != 2 or reason_to_keep(torch.bfloat16, value.shape) or 2 * value.numel() <= MOST_UNPACKED_BYTES:
        return None
    if isinstance(value, PackedWeight) and value.params.header:
        return PackedTensor.from_blob(value._qdata, value.shape)
    if value.dtype == torch.float16:
        return fp16.as_bf16(plain(value))
    return value if value.dtype == torch.bfloat16 else None


def _packed(stored: Tensor, dtype: torch.dtype, keep_mapped: bool) -> PackedWeight | None:
    if (value := packable(stored)) is None:
        return None
    if isinstance(value, PackedTensor):
        store = standalone(value)._store
        if store.header[:2] == value.shape:
            return PackedWeight.around(store.blob if keep_mapped else store.blob.clone(), store.header, dtype)
    return PackedWeight.pack(plain(value), dtype)


class Linear(comfy.ops.manual_cast.Linear):
    """Packs its weight as it loads, which is after ComfyUI has renamed, joined and split the file's tensors."""

    fused = False
    reserved_bytes = 0  # the size that patches are about to give the weight

    def __init__(self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None):
        super().__init__(in_features, out_features, bias, "meta", dtype)
        self.requires_grad_(False)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *results: Any) -> None:
        keep_mapped = metadata.get("assign_to_params_buffers", False)
        # With dynamic VRAM on, a stock layer keeps the file's type, even in the classic copy that hooks run.
        dynamic = comfy.memory_management.aimdo_enabled
        values = dict(state_dict)
        for name, old in list(self.named_parameters(recurse=False)):
            if (value := values.get(prefix + name)) is None:
                if old.is_meta:  # left as the stock layer leaves it
                    fill = torch.zeros_like if dynamic else torch.empty_like
                    comfy.utils.set_attr_param(self, name, fill(old, device="cpu"))
                continue
            dtype = value.dtype if dynamic else old.dtype
            packed = _packed(value, dtype, keep_mapped) if old.dtype.itemsize > 1 else None
            values[prefix + name] = plain(value).to(dtype, copy=not keep_mapped) if packed is None else packed
        nn.Linear._load_from_state_dict(self, values, prefix, {**metadata, "assign_to_params_buffers": True}, *results)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(self.weight, PackedWeight) and not keep_vars:
            destination[prefix + "weight"].reserved_bytes = self.reserved_bytes

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        """Replaces a parameter where torch would change it in place, under the patcher's backup of it."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        for name, old in list(self.named_parameters(recurse=False)):
            if not old.is_meta and (new := fn(old)) is not old:
                comfy.utils.set_attr_param(self, name, new)
        return self

    def convert_weight(self, weight: Any, **_: Any) -> Tensor:
        return weight.dequantize() if isinstance(weight, QuantizedTensor) else weight

    def set_weight(
        self, weight: Tensor, inplace_update: bool = False, seed: int = 0, return_weight: bool = False, **_: Any
    ) -> Tensor | None:
        dtype = self.weight.dtype
        rounded = weight if weight.dtype == dtype else comfy.float.stochastic_rounding(weight, dtype, seed=seed)
        if return_weight:
            return rounded
        if inplace_update:
            weight.data = rounded  # a hook caches this very tensor, and counts it at the weight's size
            comfy.utils.copy_to_param(self, "weight", rounded)
        else:
            packed = isinstance(self.weight, PackedWeight)
            comfy.utils.set_attr_param(self, "weight", PackedWeight.pack(rounded, dtype) if packed else rounded)
        return None

    @torch.compiler.disable  # Dynamo would take the weight for its base class
    def forward_comfy_cast_weights(self, input: Tensor) -> Tensor:
        with comfy.ops.CastBiasWeightContext(self, input, offloadable=True) as (weight, bias):
            return linear(input, weight, bias, self.fused)


class Operations(comfy.ops.manual_cast):
    Linear = Linear

    @staticmethod
    def MoEExperts(**_: Any) -> None:
        raise ArgumentError("Bitfold cannot load a model with stacked experts in ComfyUI. Use the stock loader.")


class FusedOperations(Operations):
    class Linear(Linear):  # type: ignore[assignment]
        fused = True


def packed_layers(model: nn.Module) -> Iterator[tuple[str, Linear]]:
    """Each with the key of its weight."""
    for name, module in model.named_modules():
        if isinstance(module, Linear) and isinstance(module.weight, PackedWeight):
            yield f"{name}.weight", module
