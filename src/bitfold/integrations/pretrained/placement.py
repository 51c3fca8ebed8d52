"""Decides, from packed sizes, which device holds each weight and in which layout."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from transformers.integrations.accelerate import _get_device_map, accelerate_dispatch, check_and_set_device_map

from bitfold._core import native
from bitfold._core.devices import CPU, supported, usable_device
from bitfold.checkpoint import Checkpoint
from bitfold.errors import ArgumentError, OutOfMemoryError
from bitfold.formats import LEAST_BITS, MOST_BITS, choose_layout

_WORKSPACE_BYTES = 512 << 20


def too_little_memory(name: str, device: torch.device, detail: str = "") -> OutOfMemoryError:
    remedy = "Free some, or choose a smaller model"
    if device.type == "cuda":
        remedy = (
            'Free some, use layout="compact", or keep part of the model in RAM: with gpu_memory= or, for '
            'diffusers, device="cpu" and enable_model_cpu_offload()'
        )
    return OutOfMemoryError(f"There is too little memory on {device} for {name}{detail}. {remedy}.")


def layout_on(device: torch.device, room: int, checkpoint: Checkpoint, asked: str) -> str:
    weights = sum(info.nbytes for info in checkpoint.all_tensors.values()) // 2
    return choose_layout(asked, checkpoint.stored_layout, lambda: native.best_layout(device, weights, room))


@dataclass
class Placement:
    checkpoint: Checkpoint
    layout: str
    device_map: Any  # a dict, or the name of one of accelerate's strategies until `plan` has run
    max_memory: dict[Any, Any] | None
    unplaced: tuple[str, ...] = ()  # weights that rest and run on the CPU, with no entry in the map

    @classmethod
    def choose(cls, checkpoint: Checkpoint, device: Any, layout: str, device_map: Any, max_memory: Any) -> "Placement":
        if device_map is not None and device != "auto":
            raise ArgumentError("Give either device or device_map, not both.")
        if device_map is None and max_memory is not None:
            device_map = "auto"
        device_map = {"": usable_device(device)} if device_map is None else check_and_set_device_map(device_map)
        self = cls(checkpoint, layout, device_map, max_memory)
        if isinstance(device_map, str) or len(places := self._places()) > 1:
            self.layout = choose_layout(layout, checkpoint.stored_layout)
            return self
        (only,) = places
        free = native.free_bytes(only)
        self.layout = layout_on(only, max(0, free - self.largest_bytes()), checkpoint, layout)
        if (needed := self._least_bytes()) > free:
            detail = f": packed, it needs at least {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free"
            raise too_little_memory(checkpoint.name, only, detail)
        return self

    def _places(self) -> set[torch.device]:
        if "disk" in self.device_map.values():
            raise OutOfMemoryError(
                f"Part of {self.checkpoint.name} would have to stay on disk, and Bitfold offloads only to the CPU. "
                "Allow more in max_memory, or choose a smaller model."
            )
        return {usable_device(place) for place in self.device_map.values()} | ({CPU} if self.unplaced else set())

    def largest_bytes(self) -> int:
        return max(info.nbytes for info in self.checkpoint.tensors.values())

    def _least_bytes(self) -> int:
        """Errs low, so that no model that fits is refused: the largest tensor may be a second copy of a tied one."""
        sizes = sorted((info.nbytes for info in self.checkpoint.tensors.values() if info.dtype == "BF16"), reverse=True)
        return int(sum(sizes[1:] if sizes[1:2] == sizes[:1] else sizes) * LEAST_BITS[self.layout] / 16)

    def bytes_a_weight(self) -> float:
        stored = [info for info in self.checkpoint.tensors.values() if info.layout == self.layout]
        if stored:
            return 2 * sum(info.stored_bytes for info in stored) / sum(info.nbytes for info in stored)
        return MOST_BITS[self.layout] / 8

    def plan(self, model: Any, sizes: Any) -> None:
        """Turns a strategy into a map. `sizes` is the quantizer, which transformers asks for each weight's size."""
        if isinstance(self.device_map, str):
            self.device_map = _get_device_map(model, self.device_map, self.max_memory or self._budget(), sizes)
        # transformers leaves these out where no GPU has room, and the model then brings its inputs to them.
        optional = tuple(f".{name}" for name in getattr(model, "_no_placement_params", None) or ())
        names = (name for name, _ in chain(model.named_parameters(), model.named_buffers()))
        self.unplaced = tuple(name for name in names if f".{name}".endswith(optional) and self._entry(name) is None)
        self._places()

    def _budget(self) -> dict[Any, int]:
        budget: dict[Any, int] = {}
        for index in filter(supported, range(torch.cuda.device_count())):
            room = native.free_bytes(torch.device("cuda", index)) - self.largest_bytes()
            budget[index] = max(0, room - min(_WORKSPACE_BYTES, room // 4))
        return budget | {"cpu": native.free_bytes(CPU)}

    def device_of(self, name: str) -> torch.device:
        if name in self.unplaced:
            return CPU
        if (entry := self._entry(name)) is None:
            raise ArgumentError("The device_map leaves some weights without a device. Add an entry for ''.")
        return usable_device(self.device_map[entry])

    def _entry(self, name: str) -> str | None:
        while name and name not in self.device_map:
            name = name.rpartition(".")[0]
        return name if name in self.device_map else None

    def only_gpu(self) -> torch.device | None:
        """The GPU, if one takes every weight."""
        first, *others = self._places()
        return None if others or first == CPU else first

    def offloaded(self, name: str) -> bool:
        """Whether the weight rests on the CPU and visits a GPU for each use."""
        return name not in self.unplaced and self.device_of(name) == CPU and len(self._places()) > 1

    def finish(self, model: Any) -> None:
        """Moves what transformers itself made, such as rotary tables, and hooks up a model that spans devices."""
        if len(places := self._places()) > 1:
            accelerate_dispatch(model, None, self.device_map, None, None, False)
        else:
            model.to(*places)
