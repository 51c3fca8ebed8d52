"""Turns real weights into the kinds that are hard to pack. All stay finite, so that their products can be checked."""

from collections.abc import Callable

import torch
from torch import Tensor

_Change = Callable[[Tensor, torch.Generator], Tensor]
_ROWS, _COLUMNS = 0, 1
_TILE = 16, 256


def _uniform(shape: tuple[int, ...], random: torch.Generator) -> Tensor:
    return torch.rand(shape, generator=random, device=random.device)


def _scaled(axis: int, scales: Callable[[Tensor, Tensor], Tensor]) -> _Change:
    """`scales` gets two uniform draws for each row or column."""
    return lambda weights, random: weights * scales(*_uniform((2, weights.shape[axis]), random)).unsqueeze(1 - axis)


def _dead(chance: Tensor, depth: Tensor) -> Tensor:
    return torch.where(chance < 0.3, 10 ** (-5 - 25 * depth), 1)


def _spread(size: Tensor, _: Tensor) -> Tensor:
    return 2 ** (20 * size - 10)


def _absent(chance: Tensor, _: Tensor) -> Tensor:
    return chance >= 0.3


def _pruned(weights: Tensor, random: torch.Generator) -> Tensor:
    return weights.masked_fill(_uniform(weights.shape, random) < 0.5, 0)


def _random_bits(weights: Tensor, random: torch.Generator) -> Tensor:
    """All but the exponent's top bit, which leaves them too varied to code."""
    bits = torch.randint(-(1 << 15), 1 << 15, weights.shape, generator=random, device=random.device, dtype=torch.int16)
    return (bits & ~0x4000).view(torch.bfloat16).float()


def _outliers(weights: Tensor, random: torch.Generator) -> Tensor:
    return torch.where(_uniform(weights.shape, random) < 0.01, _random_bits(weights, random), weights)


def _random_tiles(weights: Tensor, random: torch.Generator) -> Tensor:
    strip, tile = (torch.arange(n, device=weights.device) // size for n, size in zip(weights.shape, _TILE, strict=True))
    return torch.where((strip[:, None] + tile) % 3 == 1, _random_bits(weights, random), weights)


KINDS: dict[str, tuple[_Change, ...]] = {
    "real": (),
    "zeros": (lambda weights, _: torch.zeros_like(weights),),
    "constant": (lambda weights, _: torch.ones_like(weights),),
    "random-bits": (_random_bits,),
    "random-tiles": (_random_tiles,),
    "outliers": (_outliers,),
    "dead-rows": (_scaled(_ROWS, _dead),),
    "dead-columns": (_scaled(_COLUMNS, _dead),),
    "dead-both": (_scaled(_ROWS, _dead), _scaled(_COLUMNS, _dead)),
    "row-scales": (_scaled(_ROWS, _spread),),
    "column-scales": (_scaled(_COLUMNS, _spread),),
    "zero-rows": (_scaled(_ROWS, _absent),),
    "pruned": (_pruned,),
    "pruned-dead-rows": (_pruned, _scaled(_ROWS, _dead)),
}


def harden(real: Tensor, kind: str) -> Tensor:
    weights, random = real.float(), torch.Generator(real.device).manual_seed(0)
    for change in KINDS[kind]:
        weights = change(weights, random)
    return weights.bfloat16()
