"""Lists the planner's choices for a model's products, with the speed that it predicts for each."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch

from bitfold._core import abi
from bitfold._core.routes import planning
from bitfold.bench import kernels, timing

METHOD = (
    "Plans for packs of ordinary weights on the {}. Nothing was timed: the speedup over bf16 is a prediction from the "
    "GPU's published rates. `bitfold tune` measures it."
)
_TYPICAL_MAX_SIDE = {"compact": 384, "fast": 8}
_SHOWN = ("block_tokens", "block_rows", "teams", "blocks", "stages", "launches")


def run(
    models: Sequence[str] = ("Qwen3-8B",),
    tokens: Sequence[int] = kernels.TOKENS,
    *,
    extras: bool = False,
    route: str = "auto",
    card: abi.DeviceInfo | None = None,
) -> dict[str, Any]:
    """For a `card` that need not be present, or else for this machine's GPU and what was tuned on it."""
    wanted = [(model, *item) for model in models for item in kernels.shapes(model, extras).items()]
    if card is None:
        timing.require_gpu()
    device = 0 if card else torch.cuda.current_device()
    info = card or abi.get_device_info(device)
    options = abi.Options(planning.route_number(route), abi.ALLOW_UNPACK)
    rows = []
    for (model, name, shape), (layout, max_side), count in product(wanted, _TYPICAL_MAX_SIDE.items(), tokens):
        matrix = abi.Matrix(None, 0, *shape, device, abi.LAYOUTS[layout], 0, max_side)
        plan = abi.plan_product_for(info, matrix, count, options if card else planning.tuned(matrix, count, options))
        packed, bf16 = abi.predict_product(info, matrix, count, plan.route)
        case = {
            "model": model,
            "product": name,
            "layout": layout,
            "tokens": count,
            "route": abi.ROUTE_NAMES[plan.route],
            "predicted_speedup": round(bf16 / packed, 3),
        }
        rows.append(case | {field: getattr(plan, field) or None for field in _SHOWN})
    return {
        "kind": "routes",
        "machine": None if card else timing.machine(),
        "method": METHOD.format(info.name.decode(errors="replace")),
        "rows": rows,
    }
