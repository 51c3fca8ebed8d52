"""The time to the first token after a long prompt, on a model of Qwen3-8B's shape."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from bitfold.bench import DEFAULT_SOURCE, generate, timing


def _measure(model: Any, tokens: int, packed_cache: bool, repeats: int) -> dict[str, Any]:
    call = partial(generate.generating(model, 1, tokens, packed_cache), 1)
    try:
        call()
        torch.cuda.reset_peak_memory_stats()
        taken = generate.seconds(call, repeats)
    except (torch.OutOfMemoryError, MemoryError):
        return dict.fromkeys(["tokens_per_second", "first_token_ms", "peak_bytes"])
    return {
        "tokens_per_second": round(tokens / taken, 1),
        "first_token_ms": round(1e3 * taken, 1),
        "peak_bytes": torch.cuda.max_memory_allocated(),
    }


def run(
    source: str = DEFAULT_SOURCE,
    layouts: Sequence[str] = ("compact", "fast"),
    tokens: Sequence[int] = (256, 512, 1024, 2048, 4096, 8192),
    kv_cache: str = "bf16",
    repeats: int = 3,
) -> dict[str, Any]:
    """`kv_cache` is for the packed models; bf16 keeps the ordinary one."""
    generate.check_options(kv_cache, *tokens, repeats)
    rows = []
    for engine, model, weight_bytes in generate.models(source, layouts):
        cache = "bf16" if engine == "bf16" else kv_cache
        for count in tokens:
            case = {"model": generate.MODEL, "engine": engine, "kv_cache": cache, "tokens": count}
            rows.append(case | _measure(model, count, cache == "packed", repeats) | {"weight_bytes": weight_bytes})
    method = (
        f"generate() of one token after one prompt, the median of {repeats}. Real weights in {generate.MODEL}'s "
        f"shapes. {generate.SAME_FOR_BOTH}"
    )
    rows = generate.add_speedups(rows, "tokens")
    return {"kind": "prompt", "machine": timing.machine(), "method": method, "rows": rows}
