"""Times the block shapes that the planner chooses among, on this GPU, and prints a line of JSON for each.

python benchmarks/planner/measure.py > h100.jsonl
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from functools import partial

import torch

import bitfold
from bitfold._core import abi
from bitfold._core.routes import planning
from bitfold.bench import DEFAULT_SOURCE, kernels, timing
from bitfold.bench.weights import WeightPool
from bitfold.errors import ArgumentError

BLOCK_TOKENS = (8, 16, 32, 64, 96, 128, 160, 192, 224, 256)
FORMS = [(2, 4), (2, 6), (2, 8), (3, 4), (3, 5), (4, 2), (4, 3), (4, 4), (6, 2), (8, 1), (8, 2), (12, 1), (16, 1)]


def candidates(rows: int, cols: int, tokens: int, route: str, multiprocessors: int) -> Iterator[tuple[int, ...]]:
    """Values for block_tokens, block_rows, teams, blocks and multicast. The planner refuses some."""
    sizes = [size for size in BLOCK_TOKENS if route == "wgmma" or size in (8, 16, 32, 64, 128, 256)]
    enough = next((size for size in sizes if size >= tokens), sizes[-1])
    small = rows * cols < 8 * 16 * 256 * multiprocessors  # fewer than eight tiles for each
    for size, (strips, teams), multicast in itertools.product(sizes, FORMS, (0, 1)):
        if size == enough or max(64, 0 if small else enough // 2) <= size < enough:
            jobs, most = -(-rows // (16 * strips << multicast)) * -(-tokens // size), multiprocessors >> multicast
            whole_jobs = -(-jobs // -(-jobs // most))
            for blocks in {most, whole_jobs, *(n * jobs for n in (2, 3, 4, 8) if n * jobs <= most)}:
                yield size, 16 * strips, teams, blocks << multicast, multicast


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=list(kernels.MODELS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 16, 32, 64, 96, 128, 192, 256, 300, 512, 1024])
    parser.add_argument("--weights", default=DEFAULT_SOURCE)
    parser.add_argument("--routes", nargs="+", default=["wgmma", "mma"])
    arguments = parser.parse_args()
    pool, gpu = WeightPool(arguments.weights), abi.get_device_info(torch.cuda.current_device())
    shapes = [shape for model in arguments.shapes for shape in kernels.shapes(model, extras=False).values()]
    for (rows, cols), layout in itertools.product(shapes, ("compact", "fast")):
        weight = pool.matrix(rows, cols)
        packs = [bitfold.pack(weight, layout) for _ in range(kernels.copies_for(weight.shape, weight.device))]
        for tokens, route in itertools.product(arguments.tokens, arguments.routes):
            torch.cuda.empty_cache()  # or the pools of past graphs fill the GPU
            x = torch.randn(tokens, cols, dtype=torch.bfloat16, device="cuda")
            calls = [partial(bitfold.linear, x, packed) for packed in packs] * -(-12 // len(packs))
            for *shape, multicast in candidates(rows, cols, tokens, route, gpu.multiprocessors):
                with planning.forced(route, *shape, multicast=bool(multicast)):
                    try:
                        plan = planning.plan(packs[0].blob, packs[0]._store.header, tokens)[0]
                    except ArgumentError:
                        continue
                    sample = {"rows": rows, "cols": cols, "layout": abi.LAYOUTS[layout], "tokens": tokens}
                    sample |= {
                        "multiprocessors": gpu.multiprocessors,
                        "bandwidth": gpu.bandwidth,
                        "multicast": multicast,
                    }
                    sample |= {name: getattr(plan, name) for name, *_ in plan._fields_}
                    print(json.dumps(sample | {"microseconds": timing.in_graph(calls, 3)}), flush=True)


if __name__ == "__main__":
    main()
