"""Replaces a module's weights with packed ones."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bitfold import _hosts, tensor
from bitfold._core import abi, heap, native
from bitfold._core.tensor.packed import pack_strided
from bitfold._core.tensor.store import Store
from bitfold.config import BitfoldConfig, matches, reason_to_keep
from bitfold.errors import ArgumentError, OutOfMemoryError
from bitfold.formats import choose_layout
from bitfold.nn import extensions, linear, siblings
from bitfold.nn.slots import Slot, mark_skipped, slots
from bitfold.nn.summary import brief, report
from bitfold.tensor import PackedTensor

M = TypeVar("M")

log = logging.getLogger("bitfold")


class Packer:
    """Merges and packs a module's weights as their values come, for `compress` and every loader.

    Values may come in any order. Only one of them, or one run of siblings, is ever unpacked on a device.
    """

    def __init__(
        self,
        root: nn.Module,
        config: BitfoldConfig,
        device_of: Callable[[Slot], torch.device],
        layout_on: Callable[[torch.device], str] | None = None,
        may_merge: Callable[[Slot], bool] = lambda slot: True,
    ) -> None:
        """`layout_on` settles the layout "auto", unless the config has done so."""
        self.root, self.config, self.slots = root, config, slots(root)
        self._device_of, self._layout_on = device_of, layout_on or (lambda device: config.layout)
        chosen = [slot for slot in self.slots if slot.packable(config) and device_of(slot).type in ("cpu", "cuda")]
        self._to_come = set(chosen)
        self._largest = max((2 * slot.get().numel() for slot in chosen), default=0)
        self._waiting: dict[Slot, Tensor] = {}
        found = self._find_runs(filter(may_merge, chosen)) if config.merges else ()
        self._runs = {slot: (parent, run) for parent, run in found for slot in run}

    def _find_runs(self, candidates: Iterable[Slot]) -> list[tuple[nn.Module, list[Slot]]]:
        """The siblings that can be merged: untied, and bound for one device."""
        free = {each.places[0][0]: each for each in candidates if [name for _, name in each.places] == ["weight"]}
        found = []
        for parent, layers in siblings.find(self.root):
            run = [free[layer] for layer in layers if layer in free]
            if len(set(run)) == len(run) > 1 and len(set(map(self._device_of, run))) == 1:
                found.append((parent, run))
                for slot in run:
                    del free[slot.places[0][0]]
        return found

    def expects(self, slot: Slot) -> bool:
        """Whether the slot is to be packed, and has not been yet."""
        return slot in self._to_come

    def leave(self, slot: Slot | None) -> None:
        """Takes a slot off the list of those to be packed."""
        self._to_come.discard(slot)

    def _run_of(self, slot: Slot) -> tuple[nn.Module, list[Slot]]:
        return self._runs.get(slot, (self.root, [slot]))

    def put(self, slot: Slot, value: Tensor) -> None:
        """Gives an expected slot its bf16 value, which is packed on its device once its siblings have come too."""
        self._waiting[slot] = value
        parent, run = self._run_of(slot)
        if all(sibling in self._waiting for sibling in run):
            self._pack(parent, run)

    def fill(self) -> None:
        """Packs what the slots hold, and unpacks what is skipped. Siblings go together, so that none waits for long."""
        for slot in dict.fromkeys(sibling for each in self.slots for sibling in self._run_of(each)[1]):
            if self.expects(slot):
                self.put(slot, slot.get())
            elif isinstance(weight := slot.get(), PackedTensor) and any(map(self.config.skips, slot.names)):
                slot.set(weight.unpack().detach().to(self._device_of(slot)), weight.requires_grad)
        self.finish()

    def finish(self) -> None:
        for slot in list(self._waiting):  # its siblings never came, or were not bf16
            self._pack(self.root, [slot])
        names = [name for slot in self.slots for name in slot.names]
        if idle := [each for each in self.config.skip if not any(matches(name, each) for name in names)]:
            log.warning("skip names nothing in this %s: %s.", type(self.root).__name__, brief(idle))
        for slot in self.slots:
            if any(map(self.config.skips, slot.names)):
                mark_skipped(slot.get())
        _swap_in_packed_layers(self.root)
        for hook in extensions.model_hooks:
            hook(self.root)
        heap.trim()

    def _pack(self, parent: nn.Module, run: list[Slot]) -> None:
        values, device = [self._waiting.pop(slot) for slot in run], self._device_of(run[0])
        self._to_come.difference_update(run)
        if len(run) == 1 or self._stay_apart(run, values, device) or not self._pack_run(parent, run, values, device):
            for slot, value in zip(run, values, strict=True):
                self._pack_alone(slot, value, device)

    def _stay_apart(self, run: list[Slot], values: list[Tensor], device: torch.device) -> bool:
        """Whether siblings keep the packs that a file gave them.

        Each pack has its own code table, so merging means packing anew. A CPU takes longer for that than for all the
        rest of a load, and multiplies no faster afterwards. On a machine with a GPU, the model may yet move there.
        """
        if device.type != "cpu" or torch.cuda.device_count():
            return False
        return all(
            isinstance(value, PackedTensor) and value is not slot.get() and value.pack_layout == self._layout_on(device)
            for slot, value in zip(run, values, strict=True)
        )

    def _pack_run(self, parent: nn.Module, run: list[Slot], values: list[Tensor], device: torch.device) -> bool:
        """Gives siblings their rows of one pack. Declines if that would not make them smaller."""
        heights = [len(value) for value in values]
        shape = sum(heights), values[0].shape[1]
        if reason_to_keep(torch.bfloat16, shape):
            return False
        where = device if self.has_room_for(2 * shape[0] * shape[1], device) else values[0].device
        matrix = torch.empty(shape, dtype=torch.bfloat16, device=where)
        for rows, value in zip(matrix.split(heights), values, strict=True):
            # A pack travels packed, since a GPU decodes it far sooner than the host would.
            rows.copy_(value.detach().to(where) if isinstance(value, PackedTensor) else value.detach())
        store = Store.pack(matrix, abi.LAYOUTS[self._layout_on(device)])
        if store.blob.numel() >= matrix.nbytes:
            return False
        for slot, rows in zip(run, tensor.split_rows(store, heights), strict=True):
            slot.set(rows.to(device), False)
        linear.link(parent, [slot.places[0][0] for slot in run])
        return True

    def has_room_for(self, size: int, device: torch.device) -> bool:
        """A temporary may outweigh the largest weight only by the room that later weights will take anyway."""
        room = self._largest
        for slot in self._to_come:
            if size <= room:
                break
            if self._device_of(slot) == device:
                room += slot.get().numel()
        return size <= room

    def _pack_alone(self, slot: Slot, weight: Tensor, device: torch.device) -> None:
        """Packs the weight if that makes it smaller. A pack of the right layout and order is used as it is."""
        layout, exact, requires_grad = self._layout_on(device), self.config.exact, slot.get().requires_grad
        # Exact mode keeps the source's strides and `requires_grad`, because torch's choice of kernel depends on both.
        transposed = slot.multiplied_transposed() and not exact
        if isinstance(weight, PackedTensor):
            alone = weight.numel() == weight._store.header.rows * weight._store.header.cols and not weight._is_slice
            reusable = alone and weight.pack_layout == layout and (weight.mT if transposed else weight).is_contiguous()
            weight = weight.detach().to(device)  # a slice arrives unpacked
            weight = weight.unpack() if isinstance(weight, PackedTensor) and not reusable else weight
        if not isinstance(weight, PackedTensor):
            arranged = weight.detach().mT.contiguous().mT if transposed else weight
            packed = pack_strided(arranged.to(device), abi.LAYOUTS[layout])
            if packed.nbytes >= weight.nbytes:
                if weight is not slot.get():
                    slot.set(weight.to(device), requires_grad)
                return
            weight = packed
        weight.exact = exact
        slot.set(weight, requires_grad and exact)


def _swap_in_packed_layers(root: nn.Module) -> None:
    """Gives each layer with a packed weight a `forward` that multiplies by it directly, where there is one."""
    for module in root.modules():
        if any(isinstance(weight, PackedTensor) for weight in module._parameters.values()):
            if type(module) is nn.Linear:
                module.__class__ = linear.PackedLinear
            else:
                for hook in extensions.layer_hooks:
                    hook(module)


def _pack_in_place(root: nn.Module, config: BitfoldConfig) -> None:
    layouts: dict[torch.device, str] = {}
    packer = Packer(root, config, lambda slot: slot.get().device, layouts.__getitem__)
    chosen = list(filter(packer.expects, packer.slots))
    for device in {slot.get().device for slot in chosen}:
        here = [slot.get() for slot in chosen if slot.get().device == device]
        room = native.free_bytes(device) + sum(weight.nbytes for weight in here)
        best = partial(native.best_layout, device, sum(weight.numel() for weight in here), room)
        layouts[device] = choose_layout(config.layout, for_device=best)
        del here
    packer.fill()


def _is_mostly_sharded(root: nn.Module) -> bool:
    matrices = [weight for weight in root.parameters() if weight.dim() > 1]
    sharded = [weight for weight in matrices if hasattr(weight, "device_mesh")]
    return 2 * sum(map(Tensor.numel, sharded)) > sum(map(Tensor.numel, matrices))


def exhausted_memory(error: Exception) -> str | None:
    """Which memory ran out, if any. torch reports the host's as a plain RuntimeError."""
    if isinstance(error, torch.OutOfMemoryError):
        return "GPU"
    return "host" if isinstance(error, MemoryError) or "can't allocate memory" in str(error) else None


def compress(
    module: M,
    *,
    layout: str = "auto",
    exact: bool = False,
    merge: bool = True,
    skip: Sequence[str] = (),
    fast_generate: bool = True,
    config: BitfoldConfig | None = None,
) -> M:
    """Packs a module's bf16 matrices in place, on the devices where they lie, and returns the module.

    The settings are those of `BitfoldConfig`, which `config` may give instead. `bitfold.nn.summarize(module)` tells
    what was packed. A pipeline of modules may be given whole.
    """
    config = BitfoldConfig.of(config, layout=layout, exact=exact, merge=merge, skip=skip, fast_generate=fast_generate)
    root: Any = module
    if not isinstance(module, nn.Module):
        if (parts := extensions.parts_of(module)) is None:
            raise ArgumentError(
                f"compress takes a torch module, not a {type(module).__name__}. For a tensor, use pack."
            )
        root = nn.ModuleDict({name: part for name, part in parts.items() if isinstance(part, nn.Module)})
    if not any(weight.dtype == torch.bfloat16 and not weight.is_meta for weight in root.parameters()):
        raise ArgumentError(
            "The module has no bf16 weights in memory. Load it with dtype=torch.bfloat16 or, if rounding is fine, "
            "call .bfloat16() first."
        )
    if _is_mostly_sharded(root):
        raise ArgumentError(
            "The module's weights are sharded by FSDP or tensor parallelism, and shards cannot be packed. "
            "Pack the whole module, and spread it with DistributedDataParallel or a device_map."
        )
    try:
        with torch.inference_mode(False), torch.no_grad():
            _pack_in_place(root, config)
    except Exception as error:
        if not (memory := exhausted_memory(error)):
            raise
        other = ", or compress it on the CPU and move it afterwards" if memory == "GPU" else ""
        raise OutOfMemoryError(
            f"There is too little {memory} memory to pack the next weight. The module is whole and partly packed: "
            f"free some memory and call compress again{other}."
        ) from None
    finally:
        _swap_in_packed_layers(root)
    hand_over(root, config)
    return module


def hand_over(root: nn.Module, config: BitfoldConfig) -> None:
    """Makes a packed model a quantized one of its host's, and logs what was saved."""
    for adapt in _hosts.after_compress:
        adapt(root, config)
    report(root)
