"""Packs each tensor as transformers' loader hands it over.

transformers renames, stacks and splits tensors on the host, believing that the whole model goes there. Only their
results reach a device, one at a time.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from bitfold.checkpoint import CheckpointError
from bitfold.integrations.transformers.placement import CPU, Placement
from bitfold.nn import packing
from bitfold.nn.packing import Slot

# Not "bitfold", which packed folders name: plain transformers must go on refusing those.
_METHOD = "bitfold-loader"


class Abort(BaseException):
    """Carries an error past transformers, which would log any `Exception` and load on."""


class Loader(ConversionOps):
    def __init__(self, placement: Placement, exact: bool, merge: bool, verify: bool, cast: bool) -> None:
        self.placement, self.exact, self.merge, self.verify, self.cast = placement, exact, merge, verify, cast
        self.device = CPU  # the last one used
        self.kept: dict[str, torch.dtype] = {}  # tensors left in their file's type, and the model's type for each
        self.unread = set(placement.checkpoint.tensors)
        self._asked = torch.bfloat16

    def __deepcopy__(self, memo: Any) -> "Loader":
        return self

    def state_dict(self) -> dict[str, "_Unread"]:
        return {name: _Unread(self, name) for name in self.placement.checkpoint.tensors}

    def read(self, name: str, asked: torch.dtype) -> Tensor:
        self._asked = asked
        self.unread.discard(name)
        return self.placement.checkpoint.read(name, verify=self.verify)

    def begin(self, model: Any) -> None:
        self._slots = {name: slot for slot in packing.slots(model) for name in slot.names}
        self._waiting: dict[Slot, Tensor] = {}
        self._runs: dict[Slot, tuple[nn.Module, list[Slot]]] = {}
        self._to_come = {slot for slot in self._slots.values() if slot.packable()}
        if self.merge and not self.exact:
            tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
            # Offloaded siblings visit the GPU one by one, so merging them would multiply the traffic.
            free = [s for s in self._to_come if s.names[0] not in tied and not self.placement.offloaded(s.names[0])]
            for parent, run in packing.runs(model, free, lambda slot: self.placement.device_of(slot.names[0])):
                self._runs.update(dict.fromkeys(run, (parent, run)))

    def convert(self, tensors: dict[str, Any], model: Any, missing_keys: set[str], **_: Any) -> dict[str, Tensor]:
        """Returns the tensors that are left for transformers to put in place."""
        left = {}
        try:
            for name, value in tensors.items():
                value = value[0] if isinstance(value, list) else value
                if (value := self._receive(model, name, value, missing_keys)) is not None:
                    left[name] = value
        except Exception as error:
            raise Abort from error
        return left

    def _receive(self, model: Any, name: str, value: Tensor, missing: set[str]) -> Tensor | None:
        try:
            empty = model.get_parameter_or_buffer(name)
        except AttributeError:
            return value
        if value.shape != empty.shape:
            raise CheckpointError(
                f"Tensor {name} of {self.placement.checkpoint.name} has the shape {tuple(value.shape)}, but its "
                f"config.json calls for {tuple(empty.shape)}. Use the config that belongs to these weights."
            )
        value = self._typed(name, value, empty.dtype if self._asked == torch.bfloat16 else self._asked)
        if self._repeats_tied(model, name, value, missing):
            return None
        slot, self.device = self._slots.get(name), self.placement.device_of(name)
        if slot not in self._to_come or value.dtype != torch.bfloat16:
            return value.to(self.device) if type(value) is Tensor else value.unpack().to(self.device)  # type: ignore[attr-defined]
        missing.difference_update(slot.names)
        self._waiting[slot] = value
        parent, run = self._runs.get(slot, (model, [slot]))
        if all(sibling in self._waiting for sibling in run):
            self._pack(parent, run)
        return None

    def _typed(self, name: str, value: Tensor, wanted: torch.dtype) -> Tensor:
        floats = value.is_floating_point() and wanted.is_floating_point
        if value.dtype == wanted or self.cast or not floats or wanted.itemsize > max(2, value.dtype.itemsize):
            return value.to(wanted)
        self.kept[name] = wanted
        return value

    def _repeats_tied(self, model: Any, name: str, value: Tensor, missing: set[str]) -> bool:
        """Whether an equal, tied weight is already in. transformers would unpack both on the device to compare them."""
        ties = model.all_tied_weights_keys
        source = ties.get(name, name)
        for other in [source, *(target for target in ties if ties[target] == source)]:
            if other != name and other not in missing:
                if torch.equal(model.get_parameter_or_buffer(other).detach().cpu(), value):
                    self._to_come.discard(self._slots.get(name))  # type: ignore[arg-type]
                    return True
                if source in (name, other):
                    del ties[other if name == source else name]
        return False

    def _pack(self, parent: nn.Module, run: list[Slot]) -> None:
        values, layout = [self._waiting.pop(slot) for slot in run], self.placement.layout
        self._to_come.difference_update(run)
        if len(run) > 1:
            heights = [len(value) for value in values]
            where = self.device if self._has_room_for(sum(heights) * values[0].shape[1] * 2) else CPU
            matrix = torch.empty(sum(heights), values[0].shape[1], dtype=torch.bfloat16, device=where)
            for rows, value in zip(matrix.split(heights), values, strict=True):
                rows.copy_(value)
            if packing.pack_run(parent, run, matrix, self.device, layout):
                return
        for slot, value in zip(run, values, strict=True):
            packing.pack_slot(slot, value, self.device, layout, self.exact, requires_grad=True)

    def _has_room_for(self, size: int) -> bool:
        """A merged matrix may outweigh the largest tensor only by the room that later weights will take anyway."""
        room = self.placement.largest_bytes()
        for slot in self._to_come:
            if size > room and self.placement.device_of(slot.names[0]) == self.device:
                room += slot.get().numel()
        return size <= room

    def flush(self) -> None:
        """Packs siblings whose partners turned out not to be bf16."""
        for slot in list(self._waiting):
            self.device = self.placement.device_of(slot.names[0])
            self._pack(slot.places[0][0], [slot])


class _Unread:
    """Stands in the state dict for a tensor. transformers asks for `tensor[...].to(dtype=...)` when its turn comes."""

    def __init__(self, loader: Loader, name: str) -> None:
        self._loader, self._name = loader, name

    def __getitem__(self, everything: Any) -> "_Unread":
        return self

    def to(self, device: Any, dtype: torch.dtype) -> Tensor:
        return self._loader.read(self._name, dtype)


@register_quantization_config(_METHOD)
class LoaderConfig(QuantizationConfigMixin):
    def __init__(self, loader: Loader) -> None:
        self.quant_method, self.loader = _METHOD, loader

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):
    is_trainable = True

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        loader = self.quantization_config.loader
        self._packable = {name for slot in packing.slots(model) if slot.packable() for name in slot.names}
        self._bytes_a_weight = loader.placement.bytes_a_weight()
        loader.placement.plan(model, self)
        loader.begin(model)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self._bytes_a_weight if param_name in self._packable else param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return True

    def get_quantize_ops(self) -> Loader:
        return self.quantization_config.loader

    def postprocess_model(self, model: Any, **_: Any) -> None:
        """The weights look like bf16, so the model is left as an ordinary one, which PEFT and Trainer accept."""
        self.quantization_config.loader.flush()
        del model.hf_quantizer, model.is_quantized, model.quantization_method, model.config.quantization_config
