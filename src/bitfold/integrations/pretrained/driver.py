"""Drives the load of one model, for both hosts. The host builds it and names its tensors; this reads and packs them."""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitfold.checkpoint import Checkpoint, CheckpointError
from bitfold.checkpoint.header import DTYPES
from bitfold.errors import BitfoldError, OutOfMemoryError
from bitfold.integrations.prefetch import Prefetcher
from bitfold.integrations.pretrained import origin
from bitfold.integrations.pretrained.offload import OffloadingPacker
from bitfold.integrations.pretrained.placement import Placement, too_little_memory
from bitfold.integrations.pretrained.request import Request
from bitfold.nn import mixed_precision
from bitfold.nn.packer import Packer, exhausted_memory, hand_over
from bitfold.nn.summary import brief, mark_new
from bitfold.tensor import PackedTensor

log = logging.getLogger("bitfold")


def run(name: Any, load: Callable[[], Any]) -> Any:
    """Calls `load`. If memory runs out, frees what it had loaded, so that the caller can try something else."""
    try:
        with torch.inference_mode(False):
            return load()
    except Exception as error:
        if not (memory := exhausted_memory(error)):
            raise
        device = torch.device("cuda" if memory == "GPU" else "cpu")
        message = str(error if isinstance(error, BitfoldError) else too_little_memory(str(name), device))
    gc.collect()  # only now has the traceback let go of the model
    raise OutOfMemoryError(message)


def main_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The type of most of a checkpoint's floating-point bytes."""
    sizes: Counter[str] = Counter()
    for info in checkpoint.tensors.values():
        if info.dtype in ("BF16", "F16", "F32"):
            sizes[info.dtype] += info.nbytes
    return getattr(torch, DTYPES[max(sizes, key=sizes.__getitem__, default="BF16")][0])


class Load:
    may_mismatch: bool | None = False  # the hosts' `ignore_mismatched_sizes`

    def __init__(self, request: Request) -> None:
        self.checkpoint, self.config, self.cast, self.device, self.gpu_memory = request
        self.checkpoint.require_unquantised()
        self.dtype = torch.bfloat16 if self.cast else main_dtype(self.checkpoint)  # that the model computes in
        self._kept: dict[str, torch.dtype] = {}  # tensors left in their file's type, and the model's type for each
        self.mismatched: dict[str, tuple[str, torch.Size, torch.Size]] = {}  # as the hosts report them

    def begin(self, model: Any, place: Placement, order: Iterable[str], tied: Collection[str] = ()) -> None:
        """The model's parameters are on the meta device. `order` has the checkpoint's tensors as they will be taken."""
        self.placement = place
        packer = Packer if self.gpu_memory is None else partial(OffloadingPacker, budget=self.gpu_memory)
        self.packer = packer(
            model,
            self.config,
            lambda slot: place.device_of(slot.names[0]),
            lambda device: place.layout,
            # Offloaded siblings visit the GPU one by one, so merging them would multiply the traffic.
            lambda slot: slot.names[0] not in tied and not place.offloaded(slot.names[0]),
        )
        self.slots = {name: slot for slot in self.packer.slots for name in slot.names}
        self.reader = Prefetcher(self.checkpoint, order, self.config.verify, place.only_gpu())

    def fitted(self, name: str, value: Tensor, shape: torch.Size, wanted: torch.dtype) -> Tensor | None:
        """Casts a tensor only if the caller asked, or its class keeps it wider. One of another shape is left out."""
        if value.shape != shape and self.may_mismatch:
            self.mismatched[name] = name, value.shape, shape
            return None
        if value.shape != shape:
            raise CheckpointError(
                f"Tensor {name} of {self.checkpoint.name} has the shape {tuple(value.shape)}, but its "
                f"config.json calls for {tuple(shape)}. Use the config that belongs to these weights or, for a "
                "new layer, pass ignore_mismatched_sizes=True."
            )
        floats = value.is_floating_point() and wanted.is_floating_point
        widened = wanted.itemsize > max(self.dtype.itemsize, value.dtype.itemsize)
        if value.dtype == wanted or self.cast or not floats or widened:
            return value.to(wanted)
        self._kept[name] = wanted
        return value

    def put(self, name: str, value: Tensor) -> Tensor | None:
        """Packs a weight into the model. Any other tensor is returned on its device, for the host to put in place."""
        if (slot := self.slots.get(name)) and self.packer.expects(slot) and value.dtype == torch.bfloat16:
            self.packer.put(slot, value)
            return None
        value = value.to(self.placement.device_of(name))
        return value.unpack() if isinstance(value, PackedTensor) else value

    def admit(self, model: Any, missing: Collection[str], allowed: Collection[str]) -> None:
        """Tensors that the model has and its checkpoint lacks are an error, unless they fit a pattern in `allowed`."""
        source = self.checkpoint.name
        if refused := sorted(name for name in missing if not any(fnmatchcase(name, each) for each in allowed)):
            raise CheckpointError(
                f"{source} lacks the tensor{'s' * (len(refused) > 1)} {brief(refused)}, which {type(model).__name__} "
                "has. Fetch the model again, or check that its config.json belongs to these weights. If it was "
                "published so, bitfold.from_pretrained takes another model_class or, for a transformers model, "
                "allow_missing=[names] to initialise them."
            )
        if missing:
            log.warning("Not in %s, so newly initialised and untrained: %s.", source, brief(sorted(missing)))
        for name, weight in model.named_parameters():
            if name in missing:
                mark_new(weight)

    def end(self, model: Any, whole: bool = True) -> None:
        """`whole` says that the model is of the checkpoint's own class, and not a part of it or another head on it."""
        self.packer.finish()
        self.reader.close()
        self.checkpoint.check_unused(self.reader.unread, self.config.verify)
        origin.remember(model, self.checkpoint, self.reader.unread, whole)
        state = model.state_dict(keep_vars=True)
        kept = {id(state[name]): dtype for name, dtype in self._kept.items()}
        for name, value in state.items():
            if id(value) in kept:  # a tied one under each of its names
                mixed_precision.cast_when_used(model, name, kept[id(value)])
        if self.dtype != torch.bfloat16:
            advice = "so neither packed nor changed. dtype=torch.bfloat16 would cast it"
            log.warning("%s is %s, %s.", self.checkpoint.name, self.dtype, advice)
        if kept:
            log.warning(
                "Not bf16, so neither packed nor changed: %s. They are cast as they are used; "
                "dtype=torch.bfloat16 would round and pack them.",
                brief(list(self._kept)),
            )
        hand_over(model, self.config)
        self.placement.finish(model)
