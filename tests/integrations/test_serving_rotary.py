"""The rotary embedding that an engine's model gets, and its fusion with the heads' norms."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from bitfold.integrations.serving import rotary


@torch.library.custom_op("engine_like::rms_norm", mutates_args=())
def rms_norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    return torch.rms_norm(x.double(), weight.shape, weight.double(), epsilon).to(x.dtype)


rms_norm.register_fake(lambda x, weight, epsilon: x.new_empty(x.shape))


def case(size, device, rows=37):
    torch.manual_seed(0)
    angles = torch.rand(50, size // 2) * 6.28
    module = SimpleNamespace(cos_sin_cache=torch.cat([angles.cos(), angles.sin()], dim=1).bfloat16().to(device))
    x, norms = (torch.randn(shape).bfloat16().to(device) for shape in ((rows, 9 * size), (2, size)))
    return module, torch.randint(50, (rows,), device=device), x, norms


def turned(x, positions, table):
    cos, sin = table[positions, None].double().chunk(2, dim=-1)
    first, second = x.double().unflatten(1, (-1, table.shape[1])).chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).flatten(1)


def assert_rounded_once(found, expected):
    torch.testing.assert_close(found.double(), expected, rtol=1.01 * 2**-8, atol=1e-5)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(("width", "fused"), [("head", True), ("row", False), (None, False)])
@torch.inference_mode()
def test_a_compiler_fuses_each_heads_norm_into_the_rotation(device, size, width, fused):
    (module, positions, x, norms), seen = case(size, device), []

    def normed(x, norm=rms_norm):
        both = x.split([5 * size, 2 * size, 2 * size], dim=1)[:2]
        if width == "row":
            return [rms_norm(each, norms[0].repeat(each.shape[1] // size), 1e-6) for each in both]
        if width == "head":
            pairs = zip(both, norms, strict=True)
            return [norm(each.view(len(x), -1, size), weight, 1e-6).view(each.shape) for each, weight in pairs]
        return both

    def fuse(graph):
        rotary.fuse(graph, torch.ops.engine_like.rms_norm.default)
        seen.extend(node.target._opname for node in graph.nodes if hasattr(node.target, "_opname"))

    torch._dynamo.reset()
    options = {"post_grad_custom_post_pass": fuse, "fx_graph_cache": False}
    run = torch.compile(lambda x: rotary.forward(None, module, positions, *normed(x)), fullgraph=True, options=options)
    torch._dynamo.mark_dynamic(x, 0)
    torch._dynamo.mark_dynamic(positions, 0)
    for found, before in zip(run(x), normed(x, lambda x, *rest: rms_norm(x.double(), *rest)), strict=True):
        assert_rounded_once(found, turned(before, positions, module.cos_sin_cache))
    assert "rotate" in seen and ("rms_norm" in seen) == (bool(width) and not fused)


def test_odd_rows_and_positions_beyond_the_table(device):
    module, positions, x, _ = case(64, device, rows=3)
    positions[:2] = torch.tensor([-4, 1 << 40])
    both = x[:, 3:131], x[:, 128::7]
    for found, before in zip(rotary.forward(None, module, positions, *both), both, strict=True):
        assert_rounded_once(found, turned(before, positions.clamp(0, 49), module.cos_sin_cache))


def test_the_engine_keeps_the_calls_that_ask_for_more():
    module, positions, x, _ = case(64, "cpu")
    forward = partial(rotary.forward, lambda *_: "theirs", module)
    others = (
        (positions, x),
        (positions, x.half(), x.half()),
        (positions[None], x, x),
        (positions, x[:, None], x[:, None]),
    )
    assert [forward(*arguments) for arguments in others] == ["theirs"] * 4
