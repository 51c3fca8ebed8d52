"""Feeds a load from transformers' own loader, which knows which tensor belongs where, and how to stack or split it.

It is given a ticket for each tensor: an empty one, whose last size is its number. A ticket is exchanged only when the
values are needed.
"""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter, dot_natural_key

from bitfold.checkpoint import CheckpointError
from bitfold.checkpoint.finding import with_files
from bitfold.integrations.pretrained.driver import Load
from bitfold.integrations.pretrained.placement import Placement
from bitfold.integrations.pretrained.request import Request
from bitfold.nn.packer import exhausted_memory
from bitfold.nn.slots import slots
from bitfold.text import cause_of

_COMPARED_BYTES = 16 << 20
_TICKET = (0,) * 8  # how a ticket's shape starts, and no weight's does


class Abort(BaseException):
    """Carries an operation's error past transformers, which would log an `Exception` and load on."""


@contextmanager
def _aborting() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Abort(error) from None


class TicketLoad(Load, ConversionOps):
    def __init__(self, request: Request, may_lack: Sequence[str] | None = None) -> None:
        super().__init__(request)
        if any(info.dtype == "BF16" for info in self.checkpoint.tensors.values()):
            self.dtype = torch.bfloat16
        self.sees_weights = not self.checkpoint.single  # whether transformers is given a folder in which it may choose
        self.device_map = None  # the caller's
        self._may_lack, self._asked = may_lack, self.dtype
        self._operations: list[tuple[WeightConverter, list[ConversionOps]]] = []

    def __deepcopy__(self, memo: Any) -> "TicketLoad":
        return self

    def prepare(self, model_config: Any, options: dict[str, Any]) -> None:
        """Names a file for transformers only where it would find none, as with a publisher's own names."""
        self._max_memory, self.may_mismatch = options.pop("max_memory", None), options.get("ignore_mismatched_sizes")
        options["disable_mmap"] = True  # or else, on Windows, it cannot read an empty tensor
        tag = f".{options['variant']}" if options.get("variant") else ""
        usual = f"model{tag}.safetensors", f"model.safetensors.index{tag}.json"
        self.sees_weights &= any((self.checkpoint.folder / name).exists() for name in usual)
        if not self.sees_weights:
            model_config.transformers_weights = next(iter(self.checkpoint.shards))

    def issue(self, model: Any, quantizer: Any, files: list[str]) -> str:
        """Takes the files that transformers chose, and returns the file of tickets that it is to load instead."""
        if self.sees_weights:
            self.checkpoint = with_files(self.checkpoint, files)
        vars(model.config).pop("transformers_weights", None)
        device = ("auto" if self.device_map else "cpu") if self.device is None else self.device
        max_memory = self._max_memory if device == "auto" or self.device is not None else None
        if self.gpu_memory is None:
            place = Placement.choose(self.checkpoint, device, self.config.layout, self.device_map, max_memory)
        else:
            place = Placement(self.checkpoint, self.config.layout, {"": device}, None)
        ties = model.all_tied_weights_keys
        # transformers ties only after loading, and a weight is skipped under any of its names.
        partners = [name for pair in ties.items() if any(map(self.config.skips, pair)) for name in pair]
        self.config = replace(self.config, skip=[*self.config.skip, *partners])
        packable = (name for slot in slots(model) if slot.packable(self.config) for name in slot.names)
        self.element_sizes = dict.fromkeys(packable, place.bytes_a_weight())
        place.plan(model, quantizer)
        self._missing = set(model.state_dict())
        self._names = sorted(self.checkpoint.tensors, key=dot_natural_key)  # the order in which transformers loads
        self.begin(model, place, self._names, {*ties, *ties.values()})
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        tickets = {name: torch.empty(*_TICKET, number, device="cpu") for number, name in enumerate(self._names)}
        save_file(tickets, path := str(Path(self._folder.name, "tickets.safetensors")), {"format": "pt"})
        return path

    def intercept(self, conversions: list[Any]) -> None:
        for converter in conversions:
            if isinstance(converter, WeightConverter):
                self._operations.append((converter, converter.operations))
                converter.operations = [_Conversion(self, converter.operations)]

    def exchange(self, tickets: Sequence[Tensor]) -> list[Tensor]:
        self._asked = tickets[0].dtype  # transformers has cast it as it would have cast the tensor
        return self.reader.take([self._names[ticket.shape[-1]] for ticket in tickets])

    def to_convert(self, tickets: Sequence[Tensor]) -> list[Tensor]:
        """Experts are decoded and stacked on the GPU if the copies fit in the room of later weights."""
        values, gpu = self.exchange(tickets), self.placement.only_gpu()
        if gpu is None or not self.packer.has_room_for(4 * sum(2 * value.numel() for value in values), gpu):
            return values
        return [value.to(gpu) for value in values]

    @_aborting()
    def convert(self, tensors: dict[str, Any], model: Any, missing_keys: set[str], **_: Any) -> dict[str, Tensor]:
        """Returns the tensors that are left for transformers to put in place."""
        self._missing, left = missing_keys, {}
        for name, value in tensors.items():
            value = value[0] if isinstance(value, list) else value
            value = self.exchange([value])[0] if value.shape[:-1] == _TICKET else value
            if (value := self._receive(model, name, value)) is not None:
                left[name] = value
        return left

    def _receive(self, model: Any, name: str, value: Tensor) -> Tensor | None:
        try:
            empty = model.get_parameter_or_buffer(name)
        except AttributeError:
            return value
        fitted = self.fitted(name, value, empty.shape, empty.dtype if self._asked == self.dtype else self._asked)
        if fitted is None:  # It stays missing, so transformers initialises it.
            return None
        if self._repeats_tied(model, name, fitted):
            self.packer.leave(self.slots.get(name))
            return None
        if (plain := self.put(name, fitted)) is None:
            self._missing.difference_update(self.slots[name].names)
        return plain

    def _repeats_tied(self, model: Any, name: str, value: Tensor) -> bool:
        """Whether a tied weight with the same bits is already in. transformers would unpack both to compare them."""
        ties = model.all_tied_weights_keys
        source = ties.get(name, name)
        for other in [source, *(target for target in ties if ties[target] == source)]:
            if other != name and other not in self._missing:
                if _same_bits(model.get_parameter_or_buffer(other).detach(), value):
                    return True
                if source in (name, other):
                    del ties[other if name == source else name]
        return False

    def close(self, model: Any) -> None:
        for converter, operations in self._operations:  # saving reverses them, and adapters follow them
            converter.operations = operations
        self._folder.cleanup()
        stored = self.checkpoint.config or {}
        own_class = type(model).__name__ in (stored.get("architectures") or ())
        allowed = [*(self._may_lack or ()), *self.mismatched]
        allowed += [target for target, source in model.all_tied_weights_keys.items() if source in self.mismatched]
        if self._may_lack is None and not own_class:  # To ask transformers for another class is to ask for a new head.
            heads = [] if model.base_model is model else [name for name, _ in model.named_parameters()]
            allowed += ["*pooler.*", *(name for name in heads if not name.startswith(f"{model.base_model_prefix}."))]
        if getattr(model.config, "add_cross_attention", False) and not stored.get("add_cross_attention"):
            allowed += ["*.crossattention.*", "*.ln_cross_attn.*"]
        optional = model._keys_to_ignore_on_load_missing or ()
        missing = {name for name in self._missing if not any(re.search(pattern, name) for pattern in optional)}
        self.admit(model, missing, allowed)
        self.end(model, own_class or not stored.get("architectures"))


def _same_bits(held: Tensor, value: Tensor) -> bool:
    """A few rows at a time, so that neither is unpacked whole."""
    held, value = torch.atleast_1d(held), torch.atleast_1d(value)
    rows = max(1, _COMPARED_BYTES // max(1, held[:1].numel() * held.element_size()))

    def pieces(whole: Tensor) -> Iterator[Tensor]:
        return (piece.to("cpu", copy=True).contiguous().view(torch.uint8) for piece in whole.split(rows))

    return held.dtype == value.dtype and all(map(torch.equal, pieces(held), pieces(value)))


class _Conversion(ConversionOps):
    """A converter's own operations, run on the tensors that its tickets stand for."""

    def __init__(self, load: TicketLoad, operations: list[ConversionOps]) -> None:
        self._load, self._operations = load, operations

    @_aborting()
    def convert(self, tensors: dict[str, Any], **context: Any) -> dict[str, Any]:
        values = iter(self._load.to_convert([ticket for tickets in tensors.values() for ticket in tickets]))
        tensors = {pattern: [next(values) for _ in tickets] for pattern, tickets in tensors.items()}
        del values
        try:
            for operation in self._operations:
                tensors = operation.convert(tensors, **context)
        except (RuntimeError, LookupError, ValueError) as error:
            if exhausted_memory(error):
                raise
            raise CheckpointError(
                f"The tensors of {self._load.checkpoint.name} that make up {context['full_layer_name']} do not fit "
                f"together: {cause_of(error)}. One may be missing, so fetch the model again."
            ) from error
        return tensors
