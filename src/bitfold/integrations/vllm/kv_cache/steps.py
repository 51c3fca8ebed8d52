"""One step's attention over packed pages. Decoding reads them in place, and prompts unpack them for FlashAttention."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitfold.runtime.kv_pool import PAGE, Batch, Pool, Scoring

BLOCK = 128  # tokens in a page of the workspace. FlashAttention 3 loads pages of its own tile's size by TMA
_DRAFTS = 64  # more than a length on the host can be out by


class Workspace:
    """Room for one layer's keys and values of the longest sequence, in bf16. All layers share it."""

    def __init__(self, tokens: int, token_values: int, device: torch.device) -> None:
        self.blocks = _blocks(tokens + _DRAFTS)
        self._memory = torch.empty(2, self.blocks * BLOCK * token_values, dtype=torch.bfloat16, device=device)

    @staticmethod
    def size(tokens: int, token_values: int) -> int:
        return 4 * _blocks(tokens + _DRAFTS) * BLOCK * token_values

    def pages(self, heads: int, head_size: int) -> tuple[Tensor, Tensor]:
        keys, values = self._memory[:, : self.blocks * BLOCK * heads * head_size].view(2, -1, BLOCK, heads, head_size)
        return keys, values


class Layer(NamedTuple):
    pool: Pool
    scoring: Scoring
    unpacked: tuple[Tensor, Tensor]  # its keys and values in the workspace
    flash: Callable[..., Any]  # flash_attn_varlen_func, with the layer's scoring


class _Call(NamedTuple):
    """One call of FlashAttention."""

    queries: slice
    arguments: dict[str, Any]


class _Group(NamedTuple):
    """Prompts that fit in the workspace together."""

    slots: Tensor
    calls: list[_Call]


@dataclass
class Step:
    """A batch, in which the sequences that decode come first. All of its layers share what is worked out here."""

    batch: Batch
    slots: Tensor  # of the new tokens
    host_starts: Tensor  # the batch's query_starts, on the host
    host_lengths: Tensor  # likewise, but a few too long while a sequence's drafts are unverified
    few: int  # the most queries that count as decoding
    spans: Mapping[int, Sequence[tuple[int, int]]]  # by sequence, the first and last tokens of images

    def __post_init__(self) -> None:
        self._groups: dict[int, list[_Group]] = {}
        self._decodes = count = len(self.batch.lengths)
        self._decoding = self.batch
        if self.batch.most_queries > self.few or self.spans:
            self._starts, self._longest = self.host_starts.numpy()[: count + 1], self.host_lengths.numpy()[:count]
            self._queries = np.diff(self._starts)
            prompts = (at for at in range(count) if self._queries[at] > self.few or self._images(at))
            self._decodes = count = next(prompts, count)
            most = int(self._queries[:count].max(initial=0))
            self._decoding = self.batch._replace(table=self.batch.table[:count], most_queries=most)

    def attend(self, layer: Layer, queries: Tensor, out: Tensor) -> None:
        """The new tokens must be in the layer's pages."""
        if self._decodes:
            layer.pool.attend(self._decoding, queries, layer.scoring, out)
        if self._decodes == len(self.batch.lengths):
            return
        window, (keys, values) = layer.scoring.window, layer.unpacked
        if window not in self._groups:
            self._groups[window] = list(self._plan(window, len(keys)))
        for slots, calls in self._groups[window]:
            layer.pool.gather(slots, keys, values)
            for rows, arguments in calls:
                layer.flash(queries[rows], keys, values, out=out[rows], **arguments)

    def _images(self, sequence: int) -> list[tuple[int, int]]:
        """The runs of a sequence's queries that see one another both ways, as ranges of its tokens."""
        end = int(self._longest[sequence])
        start = end - int(self._queries[sequence])
        runs = ((max(first, start), min(last + 1, end)) for first, last in self.spans.get(sequence, ()))
        return [(first, stop) for first, stop in runs if stop - first > 1]

    def _plan(self, window: int, room: int) -> Iterator[_Group]:
        ends = _blocks(self._longest)
        oldest = self._longest - self._queries - window - _DRAFTS
        firsts = np.maximum(oldest, 0) // BLOCK if window else np.zeros_like(ends)
        start, held = self._decodes, 0
        for sequence in range(self._decodes, len(ends)):
            needed = ends[sequence] - firsts[sequence]
            if held + needed > room:
                yield self._group(slice(start, sequence), firsts, ends, window)
                start, held = sequence, 0
            held += needed
        yield self._group(slice(start, len(ends)), firsts, ends, window)

    def _group(self, sequences: slice, firsts: np.ndarray, ends: np.ndarray, window: int) -> _Group:
        """Each sequence's blocks from `firsts` to `ends` lie end to end in the workspace."""
        firsts, counts = firsts[sequences], (ends - firsts)[sequences]
        offsets, starts = np.cumsum(counts) - counts, self._starts[sequences.start : sequences.stop + 1]
        owners = np.repeat(np.arange(len(counts)), counts)  # of each block
        numbers = np.arange(len(owners)) + (firsts - offsets)[owners]
        table = np.minimum(offsets[:, None] + np.arange(counts.max()), len(owners) - 1)
        images = [
            (at, starts[at + 1] - self._longest[sequences][at] + first, stop - first, stop - BLOCK * firsts[at])
            for at in range(len(counts))
            for first, stop in self._images(sequences.start + at)
        ]
        sizes = np.array([(0, count, seen) for _, _, count, seen in images])
        sent = _upload(self.batch.lengths.device, owners, numbers, table, starts - starts[0], BLOCK * firsts, sizes)
        block_owners, block_numbers, block_table, query_starts, skipped, image_sizes = sent

        lengths = self.batch.lengths[sequences]
        oldest = lengths - query_starts.diff() - window + 1 if window else None
        slots = _slots(self.batch.table[sequences], block_owners, block_numbers, oldest, lengths)

        def call(first: int, count: int, longest_query: int, causal: bool, **arguments: Tensor) -> _Call:
            longest = {"max_seqlen_q": int(longest_query), "max_seqlen_k": BLOCK * table.shape[1]}
            reach = [window - 1, 0 if causal else longest["max_seqlen_q"]] if window else None
            return _Call(slice(first, first + count), {"causal": causal, "window_size": reach, **longest, **arguments})

        whole = {"cu_seqlens_q": query_starts, "seqused_k": lengths - skipped, "block_table": block_table}
        calls = [call(starts[0], starts[-1] - starts[0], np.diff(starts).max(), True, **whole)]
        for (at, first, count, _), size in zip(images, image_sizes, strict=True):  # These overwrite their causal rows.
            one = {"cu_seqlens_q": size[:2], "seqused_k": size[2:], "block_table": block_table[at : at + 1]}
            calls.append(call(first, count, count, False, **one))
        return _Group(slots, calls)


def _blocks(tokens: Any) -> Any:
    return (tokens + BLOCK - 1) // BLOCK


def _slots(table: Tensor, owners: Tensor, numbers: Tensor, oldest: Tensor | None, lengths: Tensor) -> Tensor:
    """Of each block's tokens. One that no query sees gets none, and so reads as zeros: its slot may hold NaNs."""
    owners = owners[:, None]
    tokens = torch.arange(BLOCK, device=table.device).add(numbers[:, None], alpha=BLOCK)
    pages = table[owners, (tokens // PAGE).clamp_(max=table.shape[1] - 1)]
    unseen = tokens >= lengths[owners]
    if oldest is not None:
        unseen |= tokens < oldest[owners]
    return (tokens % PAGE).add_(pages, alpha=PAGE).masked_fill_(unseen, -1).flatten()


def _upload(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """As int32, in one copy that the host does not wait for."""
    joined = torch.from_numpy(np.concatenate([array.ravel() for array in arrays]).astype(np.int32))
    if device.type == "cuda":
        joined = joined.pin_memory().to(device, non_blocking=True)
    parts = joined.split_with_sizes([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]
