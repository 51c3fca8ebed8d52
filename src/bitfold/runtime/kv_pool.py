"""One layer's KV pages as an engine holds them: written by slot, and never short of room for outliers."""

from typing import NamedTuple

import torch
from torch import Tensor

from bitfold._core import abi, native
from bitfold.runtime.layer_ops import address

PAGE = abi.PAGE_TOKENS
COLUMNS = 16  # the query heads, over all of a sequence's new tokens, that attention serves from one read of a page


def page_size(heads: int, head_size: int) -> tuple[int, int]:
    """The bytes of a packed page, and of its part of a backstop."""
    size, words = abi.kv_page_size(heads, head_size, abi.LAYOUT_FAST)
    return size, 4 * words


class Spill:
    """A ring of the newest corrections that pages had no room for. Layers that run in one stream share it."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.words = torch.empty(size // 4, dtype=torch.int32, device=device)
        self.used = torch.zeros(1, dtype=torch.int64, device=device)


class Batch(NamedTuple):
    """A step's sequences, in int32 tensors that are read when the work runs."""

    table: Tensor  # [sequences, pages]
    lengths: Tensor
    query_starts: Tensor  # [sequences + 1]
    most_queries: int


class Scoring(NamedTuple):
    scale: float
    window: int = 0
    soft_cap: float = 0.0
    sinks: Tensor | None = None  # bf16, one for each query head


class Pool:
    """Tensors of tokens here are bf16 [tokens, heads, head_size], and slots are int64."""

    def __init__(self, pages: Tensor, heads: int, head_size: int, spill: Spill, backstop: Tensor) -> None:
        """`pages` and `backstop` have a row for each page. The backstop may be pinned host memory."""
        self._held = pages, spill, backstop
        self._device = pages.get_device()
        self._most_tokens = PAGE * spill.words.nbytes // page_size(heads, head_size)[1] or 1 << 30
        buffers = map(Tensor.data_ptr, (pages, spill.words, spill.used, backstop))
        sizes = len(pages), pages.stride(0) * pages.element_size(), len(spill.words), heads, head_size
        self._pool = abi.KvPool(*buffers, *sizes, abi.LAYOUT_FAST, self._device)

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Stores the first tokens, one for each slot."""
        keys, values = _with_rows(keys), _with_rows(values)
        count, context = min(slots.shape[0], keys.shape[0]), native.context(self._device)
        for first in range(0, count, self._most_tokens):  # One call must not go round the ring.
            part = min(self._most_tokens, count - first)
            states = _states(keys, first), _states(values, first)
            abi.kv_write(self._pool, slots.data_ptr() + 8 * first, part, *states, context)

    def gather(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Unpacks into the first tokens of two contiguous tensors."""
        outputs = keys.data_ptr(), values.data_ptr()
        abi.kv_gather(self._pool, slots.data_ptr(), slots.shape[0], *outputs, native.context(self._device))

    def attend(self, batch: Batch, queries: Tensor, scoring: Scoring, out: Tensor) -> None:
        """Writes the batch's rows of `out`, which is contiguous."""
        _, heads, size = queries.shape
        if queries.stride()[1:] != (size, 1):
            queries = queries.contiguous()
        table, buffers = batch.table, (*map(Tensor.data_ptr, batch[:3]), address(scoring.sinks))  # type: ignore[arg-type]
        sequences = abi.KvBatch(*buffers, table.stride(0), *table.shape, batch.most_queries, scoring.soft_cap)
        attention = abi.Attention(queries.data_ptr(), queries.stride(0), None, 0, heads, scoring.window, scoring.scale)
        workspace = out.new_empty(abi.kv_attend_batch_workspace(self._pool, sequences, attention), dtype=torch.uint8)
        abi.kv_attend_batch(self._pool, sequences, attention, out.data_ptr(), native.context(self._device, workspace))


def _with_rows(states: Tensor) -> Tensor:
    return states if states.stride(2) == 1 else states.contiguous()


def _states(states: Tensor, first: int) -> abi.KvStates:
    tokens, heads, _ = states.stride()
    return abi.KvStates(states.data_ptr() + 2 * first * tokens, 0, heads, tokens)
