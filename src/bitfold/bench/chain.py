"""A layer's products between ordinary small kernels, as an engine runs them. No launch can overlap the one before."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bitfold._core.routes.dense import run_product
from bitfold.bench import timing
from bitfold.bench.peers import Linear
from bitfold.tensor import PackedTensor, pack

_LAYERS = 4


def _layers(products: Sequence[Linear], x: Tensor, queries: int) -> None:
    """Attention is a stand-in, of as many launches."""
    for first in range(0, len(products), 4):
        qkv, out, gate_up, down = products[first : first + 4]
        heads = qkv(F.rms_norm(x, x.shape[1:]))[:, :queries]
        x = out(heads.sin().cos().tanh())
        gate, up = gate_up(F.rms_norm(x, x.shape[1:])).chunk(2, 1)
        x = down(gate * up)


def linked(packs: Sequence[PackedTensor], prefetch: bool = True) -> list[Linear]:
    """Products that each know the pack after their own."""
    stores = [packed._store for packed in packs]
    followers = [store.matrix() if prefetch else None for store in stores[1:] + stores[:1]]
    return [
        partial(run_product, blob=store.blob, header=store.header, bias=None, next_pack=follower)
        for store, follower in zip(stores, followers, strict=True)
    ]


def timer(weights: Sequence[Tensor]) -> Callable[[int], Mapping[str, float]]:
    """For a layer's four weights: a function from a token count to each engine's microseconds a layer."""
    copies = [weight.clone() for _ in range(_LAYERS) for weight in weights]
    engines: dict[str, Sequence[Linear]] = {"bf16": [partial(F.linear, weight=weight) for weight in copies]}
    for layout in ("compact", "fast"):
        packs = [pack(weight, layout) for weight in copies]
        engines |= {layout: linked(packs), f"{layout}-no-prefetch": linked(packs, False)}
    hidden, queries = weights[1].shape

    def microseconds(tokens: int) -> dict[str, float]:
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device=weights[0].device)
        calls = {name: [partial(_layers, products, x, queries)] * 2 for name, products in engines.items()}
        return {name: timing.in_graph(each) / _LAYERS for name, each in calls.items()}

    return microseconds
