"""Eager PyTorch on a GPU, where the host's time counts: one call, an image step, a LoRA step and exact generation.

python benchmarks/eager.py calls image lora exact      # prints one JSON object; needs diffusers and peft
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

import bitfold
from bitfold.bench import DEFAULT_SOURCE, generate, timing
from bitfold.bench.weights import WeightPool

ENGINES = {"compact": {"layout": "compact"}, "fast": {"layout": "fast"}, "exact": {"layout": "compact", "exact": True}}
Timers = dict[str, Callable[[], float]]  # by case; each runs a step and gives its seconds
TURNS = 7


def filled(make: Callable[[], nn.Module], pool: WeightPool) -> Any:
    with torch.device("cuda"):
        torch.set_default_dtype(torch.bfloat16)
        model = make().eval().requires_grad_(False)
        torch.set_default_dtype(torch.float32)
    for weight in model.parameters():
        if weight.dim() == 2:
            weight.copy_(pool.matrix(*weight.shape) / 16)  # which keeps activations in range
    return model


def timer(step: Callable[[], object]) -> Callable[[], float]:
    return partial(generate.seconds, step, 1)


def language_model() -> nn.Module:
    from transformers import Qwen3Config, Qwen3ForCausalLM

    return Qwen3ForCausalLM(Qwen3Config(**generate.SHAPE))


def image_model() -> nn.Module:
    from diffusers import FluxTransformer2DModel

    return FluxTransformer2DModel()


def calls(model: Any) -> Timers:
    x = torch.randn(1, 1024, dtype=torch.bfloat16, device="cuda")

    @torch.no_grad()
    def one_round() -> float:
        """Of so few launches that none waits for room in the GPU's queue."""
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            model(x)
        return (time.perf_counter() - start) / 100

    return {"host time a call": lambda: min(one_round() for _ in range(10))}


def image(model: Any) -> Timers:
    random, found = partial(torch.randn, dtype=torch.bfloat16, device="cuda"), {}
    text = {
        "encoder_hidden_states": random(1, 512, 4096),
        "pooled_projections": random(1, 768),
        "txt_ids": random(512, 3),
    }
    for side in (512, 1024):
        tokens = (side // 16) ** 2
        step = partial(model, random(1, tokens, 64), timestep=random(1), img_ids=random(tokens, 3), **text)
        found[f"FLUX step, {side} x {side}"] = timer(torch.no_grad()(step))
    return found


def lora(model: Any) -> Timers:
    from peft import LoraConfig, get_peft_model

    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    adapted = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([weight for weight in adapted.parameters() if weight.requires_grad])

    def step(ids: torch.Tensor) -> None:
        adapted(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    batches = {tokens: torch.randint(100_000, (1, tokens), device="cuda") for tokens in (512, 2048)}
    return {f"LoRA step, {tokens} tokens": timer(partial(step, ids)) for tokens, ids in batches.items()}


def exact(model: Any) -> Timers:
    return {"generate() of 16 tokens": timer(partial(generate.generating(model, 1, 16, False), 16))}


BENCHMARKS: dict[str, tuple[Callable[[], nn.Module], Callable[[Any], Timers], list[str]]] = {
    "calls": (lambda: nn.Linear(1024, 1024, bias=False), calls, ["compact", "exact"]),
    "image": (image_model, image, ["compact", "fast", "exact"]),
    "lora": (language_model, lora, ["compact", "fast"]),
    "exact": (language_model, exact, ["exact"]),
}


def rows(name: str, pool: WeightPool) -> Iterator[dict[str, Any]]:
    make, timers, engines = BENCHMARKS[name]
    baseline = timers(filled(make, pool))
    for engine in engines:
        for case, ours in timers(bitfold.compress(filled(make, pool), **ENGINES[engine])).items():
            # They take turns, because a host's speed drifts by more than they differ.
            taken, plain = map(min, zip(*((ours(), baseline[case]()) for _ in range(TURNS)), strict=True))
            figures = {"microseconds": round(1e6 * taken, 1), "bf16_microseconds": round(1e6 * plain, 1)}
            row = {"case": case, "engine": engine, **figures, "speedup": round(plain / taken, 3)}
            print(row, file=sys.stderr, flush=True)
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--weights", default=DEFAULT_SOURCE)
    arguments = parser.parse_args()
    timing.require_gpu()
    pool = WeightPool(arguments.weights)
    measured = [row for name in arguments.benchmarks for row in rows(name, pool)]
    method = f"By the wall clock, in turns with the same bf16 model without Bitfold: the best of {TURNS} steps."
    print(json.dumps({"kind": "eager", "machine": timing.machine(), "method": method, "rows": measured}, indent=1))


if __name__ == "__main__":
    main()
