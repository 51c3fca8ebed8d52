"""Times the `mma` route's wide kernel with nothing to decode, which is its ceiling. Prints one JSON object.

CUDAFLAGS="-include $PWD/benchmarks/ceiling/unpacked.cuh" cmake -S . -B build/ceiling && cmake --build build/ceiling
BITFOLD_LIBRARY=build/ceiling/libbitfold.so python benchmarks/ceiling/measure.py
"""

import argparse
import json
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bitfold import pack
from bitfold._core.routes import planning
from bitfold._core.routes.dense import run_product
from bitfold.bench import DEFAULT_SOURCE, kernels, timing
from bitfold.bench.peers import Linear
from bitfold.bench.weights import WeightPool


def unpacked_product(weight: Tensor) -> Linear:
    """A `fast` pack whose planes are the weights themselves, each lane's pairs of a step in two runs of 16 bytes."""
    store = pack(weight, "fast")._store
    strips, steps = len(weight) // 16, weight.shape[1] // 32
    planes = -(-(64 + 16 * strips + 4 * (strips * steps // 8 + 1)) // 128) * 128
    pairs = weight.view(torch.int32).view(strips, 8, 2, steps, 2, 2, 4).permute(0, 3, 4, 1, 6, 5, 2)
    blob = torch.cat([store.blob[:planes], pairs.reshape(-1).view(torch.uint8)])
    return partial(run_product, blob=blob, header=store.header, bias=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--weights", default=DEFAULT_SOURCE)
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 512, 2048])
    arguments = parser.parse_args()
    pool, layer = WeightPool(arguments.weights), {tokens: torch.zeros(2) for tokens in arguments.tokens}
    for shape in kernels.shapes("Qwen3-8B", False).values():
        copies = [pool.matrix(*shape) for _ in range(kernels.copies_for(shape, torch.device("cuda")))]
        engines = [partial(F.linear, weight=weight) for weight in copies], [unpacked_product(w) for w in copies]
        for tokens, microseconds in layer.items():
            x = torch.randn(tokens, shape[1], dtype=torch.bfloat16, device="cuda")
            with planning.forced("mma", 256):
                kernels.check_product("The unpacked kernel", engines[1][0](x), engines[0][0](x))
                microseconds += torch.tensor([kernels.time_products(products, x) for products in engines])
    rows = [
        {"tokens": tokens, "microseconds": float(ours), "speedup": float(theirs / ours)}
        for tokens, (theirs, ours) in layer.items()
    ]
    print(json.dumps({"kind": "ceiling", "machine": timing.machine(), "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
