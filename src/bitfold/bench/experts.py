"""Times one layer's experts, packed, beside each of transformers' bf16 implementations."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitfold.bench import DEFAULT_SOURCE, timing
from bitfold.bench.weights import WeightPool
from bitfold.errors import BitfoldError
from bitfold.nn import compress

MODEL = "Qwen3-30B-A3B"
TOKENS = (1, 2, 4, 8, 16, 32, 512, 2048, 8192)
METHOD = (
    "A layer's whole experts module: both projections, the activation and the weighted sum. Calls run back to back, "
    "each with its own uniformly random routing, so weights are cold; the median of nine rounds. Every engine is timed "
    "eagerly and, if it can be captured, in a CUDA graph, and keeps its better time. Speedup is the fastest bf16 "
    "engine's time over the engine's. Shapes are filled with runs of real MLP weights from {}."
)
_SHAPES = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
_FEW_TOKENS = 32


def _bf16_experts(pool: WeightPool) -> Any:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    with torch.device("meta"):
        module = Qwen3MoeExperts(Qwen3MoeConfig(**_SHAPES))
    for name, empty in list(module.named_parameters()):
        weights = pool.matrix(empty.shape[0] * empty.shape[1], empty.shape[2]).view(empty.shape)
        setattr(module, name, nn.Parameter(weights, requires_grad=False))
    return module


def _inputs(tokens: int, random: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.randn(tokens, _SHAPES["hidden_size"], generator=random, device=random.device)
    scores = torch.rand(tokens, _SHAPES["num_experts"], generator=random, device=random.device)
    weights, ids = scores.topk(_SHAPES["num_experts_per_tok"])
    return x.bfloat16(), ids, weights.softmax(-1).bfloat16()


def _time(module: nn.Module, inputs: Sequence[tuple[Tensor, ...]], capturable: bool) -> float:
    calls = [partial(module, *each) for each in inputs]
    eager = timing.eager(calls)
    return min(eager, timing.in_graph(calls)) if capturable else eager


@torch.no_grad()
def run(tokens: Sequence[int] = TOKENS, source: str = DEFAULT_SOURCE) -> dict[str, Any]:
    timing.require_gpu()
    plain = _bf16_experts(WeightPool(source))
    packed = {layout: compress(copy.deepcopy(plain), layout=layout) for layout in ("compact", "fast")}
    random, rows = torch.Generator("cuda").manual_seed(0), []
    # Elsewhere torch's grouped product loops on the host. transformers' "eager" always does, and is far slower.
    capturable = {"batched_mm": True, "grouped_mm": torch.cuda.get_device_capability()[0] in (9, 10)}
    for count in tokens:
        few = count <= _FEW_TOKENS  # beyond that, batched_mm's copy of an expert for each token would not fit
        inputs, times = [_inputs(count, random) for _ in range(16 if few else 1)], {}
        for name in capturable if few else ["grouped_mm"]:
            plain.config._experts_implementation = name
            times[f"bf16-{name}"] = _time(plain, inputs, capturable[name])
        best, expected = min(times.values()), plain(*inputs[0]).float()
        for layout, module in packed.items():
            if not (module(*inputs[0]) - expected).norm() <= 0.02 * expected.norm():
                raise BitfoldError(f"{layout} gave a wrong result at {count} tokens, so its time would mean nothing.")
            times[layout] = _time(module, inputs, True)
        for engine, time in times.items():
            rows.append(
                {"model": MODEL, "tokens": count, "engine": engine, "microseconds": time, "speedup": best / time}
            )
    return {"kind": "experts", "machine": timing.machine(), "method": METHOD.format(source), "rows": rows}
