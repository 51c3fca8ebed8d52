"""What `layout="auto"` means in a serving engine on a GPU: whichever gives more throughput. Imports no torch."""

from typing import NamedTuple

from bitfold.formats import TYPICAL_BITS

USUAL_SHARE = 0.9  # of a GPU's memory, that an engine fills
USUAL_BATCH = 256  # sequences
# What `fast` gains on a busy server, and so the most cache that it may cost: usually, and with the quickest memory.
_USUAL_GAIN, _GREATEST_GAIN = 0.08, 0.13
_LARGE_BATCH = 32
# Bytes a second for each multiprocessor, from which decoding `compact` is the limit: in a large batch, and in any.
_QUICK_MEMORY, _QUICKEST_MEMORY = 22e9, 30e9


class Choice(NamedTuple):
    layout: str
    reason: str


def choose(weights: int, memory: float, bandwidth: float, batch: float, stored: str | None = None) -> Choice:
    """`memory` is for weights and cache, `bandwidth` for one multiprocessor, and `batch` the tokens a weight meets."""
    compact, fast = (memory - weights * TYPICAL_BITS[layout] / 8 for layout in ("compact", "fast"))
    if fast <= 0:
        return Choice("compact", "`fast` would leave no room for a KV cache")
    lost = f"{1 - fast / compact:.0%} of the KV cache"
    if fast < (1 - (_GREATEST_GAIN if bandwidth > _QUICKEST_MEMORY else _USUAL_GAIN)) * compact:
        return Choice("compact", f"`fast` would cost {lost}")
    if bandwidth > _QUICKEST_MEMORY:
        return Choice("fast", f"this GPU reads memory faster than it decodes `compact`, and it costs only {lost}")
    if bandwidth > _QUICK_MEMORY and batch >= _LARGE_BATCH:
        return Choice("fast", f"it is quicker for large batches, and costs only {lost}")
    if stored:
        return Choice(stored, "the folder has it, and the other would gain little")
    return Choice("compact", "reading weights is the limit here, and it is the smaller")
