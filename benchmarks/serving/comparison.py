"""What the benchmarks of the offline engines and of vLLM's server share: settings, timing and the report."""

import json
import os
import random
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}
# vLLM's. Both benchmarks use these, so one finds what the other has compiled.
SETTINGS = {
    "max_model_len": 4608,
    "max_num_seqs": 256,
    "max_num_batched_tokens": 8192,
    "max_cudagraph_capture_size": 256,
    "kernel_config": {"enable_jit_warmup": False},  # a case's first run compiles the sampling kernels that it needs
}
CHECKED_PROMPT = list(range(100, 120))
TIMING = (
    "A case first runs for four tokens. Each run has new random prompts, and sampling is greedy. Tokens are the new "
    "ones, or the prompts' if each has only one. Speedup is over bf16."
)


class Result(NamedTuple):
    rates: dict[str, float]  # tokens a second, by case
    logprobs: dict[Any, float]  # of the 20 likeliest tokens after CHECKED_PROMPT
    facts: dict[str, Any]


def variables(engine: str) -> dict[str, str]:
    """An engine is bf16 or a layout. Engines compile side by side, so each has a cache of its own."""
    root = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm")).expanduser().absolute()
    cache = root / "bitfold-benchmarks" / engine
    return OFFLINE | {"VLLM_CACHE_ROOT": str(cache)} | ({} if engine == "bf16" else {"BITFOLD_LAYOUT": engine})


def rate(generate: Callable[[list[list[int]], int], Any], case: str, runs: int) -> float:
    """Of the best run."""
    sequences, length, new = map(int, re.split("[x+]", case))
    draw, seconds = random.Random(case), []
    for count in (min(new, 4), *[new] * runs):
        prompts = [draw.choices(range(100_000), k=length) for _ in range(sequences)]
        start = time.perf_counter()
        generate(prompts, count)
        seconds.append(time.perf_counter() - start)
    return round(sequences * (new if new > 1 else length) / min(seconds[1:]), 1)


def compare(model: str, results: dict[str, Result]) -> list[dict[str, Any]]:
    """A row for each engine and case."""
    baseline, expected, _ = results["bf16"]
    rows = []
    for engine, (rates, logprobs, facts) in results.items():
        common = expected.keys() & logprobs.keys()
        if len(common) < 10 or max(abs(expected[token] - logprobs[token]) for token in common) > 0.5:
            raise SystemExit(f"{engine} does not give bf16's probabilities, so its time would mean nothing.")
        for case, tokens in rates.items():
            figures = {"tokens_per_second": tokens, "speedup": round(tokens / baseline[case], 3)}
            rows.append({"model": Path(model).name, "case": case, "engine": engine} | facts | figures)
    return rows


def report(kind: str, gpu: str, method: str, rows: list[dict[str, Any]]) -> None:
    print(json.dumps({"kind": kind, "machine": {"gpu": gpu}, "method": f"{method} {TIMING}", "rows": rows}, indent=1))
