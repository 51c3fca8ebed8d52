"""Products on a layer's packed weights, in a form that an engine can compile, cache and capture.

A compiled graph names a weight by a small host tensor and holds nothing else about it. A pack's size and description
depend on its values, so a graph that held them would differ from layer to layer, each to be compiled anew, and a
compile cache, which engines key by configuration alone, would apply it to other weights or another layout.
"""

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bitfold._core import abi
from bitfold._core.ops import define_opaque
from bitfold._core.routes.dense import run_product
from bitfold._core.tensor.products import mismatch
from bitfold._core.tensor.store import Store
from bitfold.integrations.serving.incoming import Packer
from bitfold.tensor import PackedTensor, grouped_linear, linear

_numbers = itertools.count()
_handles: "weakref.WeakValueDictionary[int, Handle]" = weakref.WeakValueDictionary()


class Handle:
    """One weight of one layer."""

    _latest: "weakref.ref[Handle] | None" = None  # of any layer's, the last to be multiplied

    def __init__(self, layer: nn.Module, name: str, exact: bool, pack: Packer) -> None:
        self._layer = weakref.ref(layer)
        self._name = name
        self.exact = exact
        self.lent = False  # whether it is unpacked whole for the engine's kernels
        self.pack = pack
        self.rows, self.cols = self.weight.shape[-2:]
        self._bf16_product: Callable[..., Tensor] = getattr(
            getattr(layer, "quant_method", None), "bf16_product", F.linear
        )
        self._follower: weakref.ref[Handle] | None = None
        number = next(_numbers)
        _handles[number] = self
        self.key = torch.tensor([number], device="cpu")

    @property
    def weight(self) -> PackedTensor:
        return getattr(self._layer(), self._name)

    @property
    def matrix(self) -> abi.Matrix:
        return self.weight._store.matrix()

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.bitfold_serving.linear(x, bias, self.key, self.rows)
        return self._linear(x, bias)

    def lookup(self, ids: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.bitfold_serving.lookup(ids, self.key, self.cols)
        return self._lookup(ids)

    def grouped(self, x: Tensor, ids: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.bitfold_serving.grouped(x, ids, self.key, self.rows)
        return self._grouped(x, ids)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = self.weight
        if self.exact:
            return self._bf16_product(x, weight.unpack(), bias)
        if not x.is_cuda or mismatch(x, weight, bias):
            return linear(x, weight, bias)
        return run_product(x, weight.blob, weight._store.header, bias, self._likely_next(x.get_device()))

    def whole_pack_for(self, x: Tensor, bias: Tensor | None) -> tuple[Store, abi.Matrix | None] | None:
        """For a caller that multiplies `x` itself now: the pack and the likely next one. None if only `linear` can."""
        weight = self.weight
        if self.exact or bias is not None or mismatch(x, weight, None):
            return None
        return weight._store, self._likely_next(x.get_device())

    def _likely_next(self, device: int) -> abi.Matrix | None:
        """The weight that followed this one last time. An engine runs a step before it captures one."""
        follower, mine = self._follower and self._follower(), weakref.ref(self)
        if latest := Handle._latest and Handle._latest():
            latest._follower = mine
        Handle._latest = mine
        matrix = follower.matrix if follower else None
        return matrix if matrix is not None and matrix.device == device else None

    def _lookup(self, ids: Tensor) -> Tensor:
        return self.weight.lookup(ids)

    def _grouped(self, x: Tensor, ids: Tensor) -> Tensor:
        return grouped_linear(x, self.weight, ids)


def handle_of(key: Tensor) -> Handle:
    return _handles[int(key)]


define = partial(define_opaque, torch.library.Library("bitfold_serving", "DEF"))


def _expose(name: str, arguments: str, fake: Callable[..., Tensor]) -> None:
    """Makes an op of a handle's method."""

    def run(*values: Any) -> Tensor:
        *tensors, key, _width = values
        return getattr(handle_of(key), f"_{name}")(*tensors).contiguous()

    define(f"{name}({arguments}, Tensor key, int width) -> Tensor", run, fake)


_expose("linear", "Tensor x, Tensor? bias", lambda x, bias, key, width: x.new_empty((*x.shape[:-1], width)))
_expose("lookup", "Tensor ids", lambda ids, key, width: ids.new_empty((*ids.shape, width), dtype=torch.bfloat16))
_expose("grouped", "Tensor x, Tensor ids", lambda x, ids, key, width: x.new_empty((*ids.shape, width)))
