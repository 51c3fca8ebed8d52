"""The ops under opcheck and torch.compile."""

import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import bitfold
from bitfold._core import ops
from bitfold._core.routes import planning
from support.torch_helpers import assert_accurate, block, distance, native_calls, random, same_bits, weight


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.mark.slow
def test_opcheck(device):
    packed = bitfold.pack(weight(128, 128, device=device))
    pack = packed.blob, list(packed._store.header)
    x, ids = random(3, 128, device=device), torch.tensor([1, 0, 3, 3, 2, 0], device=device)
    for op, args in [
        (ops.unpack, (*pack, 5, 20)),
        (ops.lookup, (*pack, ids)),
        (ops.product, (x, *pack, None)),
        (ops.product, (x.clone().requires_grad_(), *pack, random(128, device=device).requires_grad_())),
        (torch.ops.bitfold.partial_product, (x.clone().requires_grad_(), *pack, 32, 64, random(64, device=device))),
        (ops.grouped_product, (x.clone().requires_grad_(), *pack, 4, ids, random(4, 32, device=device))),
        (ops.grouped_gradient, (random(6, 32, device=device), *pack, 4, ids)),
    ]:
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.parametrize("call", [bitfold.linear, F.linear])
def test_compiled_at_many_rows_runs_one_row_by_its_own_plan(device, call):
    w = weight(96, 128, device=device)
    packed = bitfold.pack(w)
    compiled = torch.compile(lambda x: call(x, packed), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (2048, 7, 1):
        x = random(rows, 128, device=device)
        with (
            mock.patch.object(planning, "call", wraps=planning.call) as plan,
            native_calls() as calls,
            torch.compiler.set_stance("fail_on_recompile" if rows == 7 else "default"),
        ):
            assert_accurate(compiled(x), x, w)
        assert plan.call_args.args[2] == rows
        assert rows == 2048 or calls == {"product": 1}


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_siblings_share_a_product_until_one_is_hooked(device, mode):
    plain, packed, x = block(device), bitfold.compress(block(device)), random(1, 3, 128, device=device)
    for expected in ({"product": 4}, {"product": 3, "grouped_product": 3}):
        compiled = torch.compile(packed, fullgraph=True, backend="aot_eager")
        with mode(), native_calls() as calls:
            assert distance(compiled(x.clone()), plain(x.clone())) < 0.02
        assert calls == expected
        for module in (plain, packed):
            module.attention.k_proj.register_forward_pre_hook(lambda layer, args: args[0].mul_(2))
        torch.compiler.reset()
    assert isinstance(packed.to("cpu").attention.q_proj.weight, bitfold.PackedTensor)


@pytest.mark.slow
def test_compiled_code_sees_a_write():
    layer, x = bitfold.compress(torch.nn.Linear(128, 128, False, dtype=torch.bfloat16)), random(2, 128)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    before = compiled(x)
    layer.weight.mul_(2)
    assert same_bits(compiled(x), before * 2)


@pytest.mark.gpu
@pytest.mark.slow
def test_inductor_with_cuda_graphs():
    plain, packed = block("cuda").mlp, bitfold.compress(block("cuda").mlp)
    compiled = torch.compile(packed, fullgraph=True, dynamic=True, mode="reduce-overhead")
    with torch.no_grad():
        for seed, rows in enumerate([3, 3, 3, 3, 200, 200, 200, 3]):
            x = random(rows, 128, device="cuda", seed=seed)
            with native_calls() as calls:
                assert distance(compiled(x), plain(x)) < 0.02
    assert not calls  # replayed
