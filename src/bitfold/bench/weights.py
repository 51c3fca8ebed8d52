"""Real weights in any shape, since how fast a pack decodes depends on its values."""

import re

import torch
from torch import Tensor

from bitfold import checkpoint
from bitfold.bench import DEFAULT_SOURCE
from bitfold.errors import ArgumentError

_POOL_WEIGHTS = 1 << 25


class WeightPool:
    """The MLP matrices of a bf16 checkpoint's middle layers, end to end. A row of a new matrix is a run cut from them.

    A model's first layers are easier to decode than the rest.
    """

    def __init__(self, source: str = DEFAULT_SOURCE, device: torch.device | str = "cuda") -> None:
        found = checkpoint.resolve(source)
        found.require_bf16()
        matrices = [info for info in found.tensors.values() if info.dtype == "BF16" and len(info.shape) >= 2]
        parts: list[Tensor] = []
        matrices = [info for info in matrices if "mlp" in info.name] or matrices
        matrices.sort(key=lambda info: [int(number) for number in re.findall(r"\d+", info.name)])
        for _, info in sorted(enumerate(matrices), key=lambda item: abs(2 * item[0] - len(matrices))):
            if sum(map(len, parts)) < _POOL_WEIGHTS:
                parts.append(found.read(info.name, decode=True).flatten()[:_POOL_WEIGHTS])
        if not parts:
            raise ArgumentError(f"{source} has no bf16 matrix to take weights from. Name a bf16 language model.")
        self._pool = torch.cat(parts).to(device)
        self._random = torch.Generator(self._pool.device).manual_seed(0)

    def matrix(self, rows: int, cols: int) -> Tensor:
        pool = self._pool if len(self._pool) >= 2 * cols else self._pool.repeat(2 * cols // len(self._pool) + 1)
        runs = pool.unfold(0, cols, 1)
        starts = torch.randint(len(runs), (rows,), generator=self._random, device=pool.device)
        return runs[starts]
