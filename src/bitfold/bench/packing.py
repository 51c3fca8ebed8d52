"""Times packing a whole model on the GPU, and unpacking beside a plain copy."""

import time
from typing import Any

import torch

from bitfold.bench import DEFAULT_SOURCE, kernels, timing
from bitfold.bench.weights import WeightPool
from bitfold.tensor import pack

_LAYERS = 36
METHOD = (
    "Qwen3-8B's shapes, filled with runs of real MLP weights from {}. Packing is the wall time of 36 layers' four "
    "matrices, the embedding and the head, one after another. Unpacking is of a layer's four matrices, cold, in a CUDA "
    "graph; its rate counts bytes read and written, as does that of the bf16 copy beside it."
)


@torch.no_grad()
def run(source: str = DEFAULT_SOURCE) -> dict[str, Any]:
    timing.require_gpu()
    pool, model = WeightPool(source), kernels.MODELS["Qwen3-8B"]
    layer, head = [pool.matrix(*shape) for shape in model.layer().values()], pool.matrix(*model.extras()["head"])
    plain_bytes = sum(weight.nbytes for weight in layer)
    copy_rate = 2 * plain_bytes / len(layer) / timing.in_graph([weight.clone for weight in layer] * 4) / 1e3
    rows = []
    for layout in ("compact", "fast"):
        packs = [pack(weight, layout) for weight in layer]
        microseconds = len(layer) * timing.in_graph([packed.unpack for packed in packs] * 4)
        rate = (plain_bytes + sum(packed.nbytes for packed in packs)) / microseconds / 1e3
        start = time.perf_counter()
        size = sum(pack(weight, layout).nbytes for weight in layer * _LAYERS + [head, head])
        rows.append(
            {
                "engine": layout,
                "pack_seconds": round(time.perf_counter() - start, 3),
                "model_bytes": size,
                "unpack_gb_per_second": round(rate),
                "copy_gb_per_second": round(copy_rate),
                "share_of_copy": round(rate / copy_rate, 3),
            }
        )
    return {"kind": "packing", "machine": timing.machine(), "method": METHOD.format(source), "rows": rows}
