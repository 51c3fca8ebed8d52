"""What only Hopper's kernels do: multicast, staged results, epilogues, prefetching and tokens sorted by expert."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from bitfold._core import abi, native
from bitfold._core.routes import planning
from bitfold._core.routes.grouped import mix_experts
from bitfold.errors import ArgumentError
from bitfold.runtime import layer_ops
from support.kernels import (
    POISON,
    allowed,
    assert_close,
    bits,
    inputs,
    packed,
    poisoned,
    product,
    random,
    routed,
    routes,
)

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("layout", ["compact", "fast"])]

FORMS = [(32, 4), (48, 2), (64, 1), (64, 2), (96, 2), (128, 1), (192, 1), (256, 1)]


@pytest.fixture(autouse=True)
def on_hopper():
    if abi.ROUTE_WGMMA not in routes():
        pytest.skip("needs Hopper")


@pytest.mark.parametrize("flags", [abi.NO_MULTICAST, abi.MULTICAST], ids=["staged", "multicast"])
@pytest.mark.parametrize("block_tokens", [64, 96, 128, 160, 192, 224, 256])
def test_long_inputs(layout, flags, block_tokens):
    weight, matrix = packed("normal", 600, 1040, layout)
    bias, ran = random(600), 0
    for tokens, (block_rows, teams), blocks in itertools.product(
        (block_tokens - 5, 9 * block_tokens + 7), FORMS, (0, 2, 14)
    ):
        x, options = inputs(tokens, 1040), abi.Options(abi.ROUTE_WGMMA, flags, block_tokens, block_rows, teams, blocks)
        if allowed(abi.plan_product, matrix, tokens, options):
            y, case = product(matrix, x, options, bias, margin=8), (tokens, block_rows, teams, blocks)
            assert_close(y, x, weight, bias, case)
            assert torch.equal(bits(y), bits(product(matrix, x, options, bias, margin=3))), (
                case
            )  # which TMA cannot store
            ran += 1
    assert ran >= 12


@pytest.mark.parametrize("block_tokens", [8, 16, 32, 64, 96, 128, 160, 192, 224, 256])
@pytest.mark.parametrize("kind", ["normal", "heavy_tails"])
def test_a_gated_product_equals_its_two_kernels(layout, kind, block_tokens):
    inner, cols, ran = 304, 1040, 0
    _, matrix = packed(kind, 2 * inner, cols, layout)
    for tokens, form, flags in itertools.product(
        (1, block_tokens - 5, 9 * block_tokens + 7), FORMS, (abi.NO_MULTICAST, abi.MULTICAST)
    ):
        options = abi.Options(abi.ROUTE_WGMMA, flags, block_tokens, *form, 6)
        if not (plan := allowed(abi.plan_epilogue, matrix, tokens, abi.EPILOGUE_GATE, options)) or not plan.route:
            continue
        x, y, context = inputs(tokens, cols), poisoned(tokens + 1, inner), native.context(matrix.device)
        abi.gated_product(matrix, x.data_ptr(), x.stride(0), tokens, y.data_ptr(), options, context, matrix)
        options.blocks = plan.blocks  # whole jobs, so that the sums come in the same order
        expected = layer_ops.silu_gate(product(matrix, x, options).contiguous())
        assert torch.equal(bits(y[:-1]), bits(expected)) and (bits(y[-1]) == POISON).all(), (tokens, form, flags)
        ran += 1
    assert ran >= 3


@pytest.mark.parametrize("block_tokens", [64, 128, 256])
@pytest.mark.parametrize("rows", [600, 4104])
def test_a_normed_product_equals_its_separate_steps(layout, rows, block_tokens):
    cols, ran = 4304, 0
    (weight, matrix), scales = packed("normal", rows, cols, layout), random(rows)
    for tokens, form, flags in itertools.product(
        (1, block_tokens - 3, 2 * block_tokens - 6), FORMS, (abi.NO_MULTICAST, abi.MULTICAST)
    ):
        options = abi.Options(abi.ROUTE_WGMMA, flags, block_tokens, *form)
        if not (plan := allowed(abi.plan_epilogue, matrix, tokens, abi.EPILOGUE_NORM, options)) or not plan.route:
            continue
        x, workspace, results = inputs(tokens, cols), poisoned(plan.workspace_bytes // 2).view(torch.uint8), []
        context = native.context(matrix.device, workspace)
        for residual in (random(tokens, rows), torch.zeros(tokens, rows, dtype=torch.bfloat16, device="cuda")):
            total, y = poisoned(tokens + 1, rows), poisoned(tokens + 1, rows)
            norm = residual.data_ptr(), scales.data_ptr(), 1e-6, total.data_ptr()
            abi.normed_product(matrix, x.data_ptr(), x.stride(0), tokens, *norm, y.data_ptr(), options, context)
            assert (bits(total[-1]) == POISON).all() and (bits(y[-1]) == POISON).all()
            results.append((residual, total[:-1], y[:-1]))
        (residual, total, y), (_, alone, _) = results
        assert_close(alone, x, weight, None, (tokens, form, flags))
        assert torch.equal(bits(total), bits(alone + residual))
        # The squares are added in another order, which may tip each of two roundings.
        torch.testing.assert_close(y, layer_ops.add_norm(None, total, scales, 1e-6), rtol=2**-6, atol=0)
        ran += 1
    assert ran >= 2


def test_an_epilogue_that_cannot_run_is_refused(layout):
    _, matrix = packed("normal", 604, 1040, layout)
    x, y = inputs(4, 1040), poisoned(4, 604)
    operands = matrix, x.data_ptr(), x.stride(0), 4
    assert not any(abi.plan_epilogue(matrix, 4, each).route for each in (abi.EPILOGUE_GATE, abi.EPILOGUE_NORM))
    with pytest.raises(ArgumentError, match="bitfold_silu_gate"):
        abi.gated_product(*operands, y.data_ptr())
    with pytest.raises(ArgumentError, match="bitfold_sum_norm"):
        abi.normed_product(*operands, y.data_ptr(), y.data_ptr(), 1e-6, y.data_ptr(), y.data_ptr())


def test_prefetching_changes_nothing(layout):
    _, matrix = packed("normal", 600, 1040, layout)
    others = [packed(*each, layout)[1] for each in [("normal", 5027, 96), ("normal", 17, 4304), ("finite_bits", 3, 5)]]
    for tokens, other in itertools.product((1, 40, 200), others):
        x = inputs(tokens, 1040)
        assert torch.equal(bits(product(matrix, x, None, next_pack=other)), bits(product(matrix, x, None)))


@pytest.mark.parametrize("block_tokens", [0, 8, 16, 32, 64, 128, 192])
@pytest.mark.parametrize("kind", ["normal", "heavy_tails", "dead_columns"])
def test_sorted_products(layout, kind, block_tokens):
    groups, rows, cols, repeat, ran = 6, 208, 552, 3, 0
    weight, matrix = packed(kind, groups * rows, cols, layout)
    bias = random(groups, rows)
    for tokens, form, flags in itertools.product((1, 331), FORMS, (abi.NO_MULTICAST, abi.MULTICAST)):
        x, count, options = (
            inputs(tokens, cols),
            tokens * repeat,
            abi.Options(abi.ROUTE_WGMMA, flags, block_tokens, *form, 10),
        )
        if not (size := abi.grouped_workspace(matrix, groups, count, options)):
            continue
        ids, y, workspace = routed(count, groups), poisoned(count + 1, rows), poisoned(size // 2).view(torch.uint8)
        operands = ids.data_ptr(), count, x.data_ptr(), x.stride(0), repeat, bias.data_ptr(), y.data_ptr()
        abi.grouped_product(matrix, groups, *operands, options, native.context(matrix.device, workspace))
        assert (bits(y[-1]) == POISON).all() and (bits(y[:-1][(ids < 0) | (ids >= groups)]) == 0).all()
        for group in range(groups):
            pairs, case = (ids == group).nonzero().squeeze(1), (tokens, form, flags, group)
            assert_close(y[pairs], x[pairs // repeat], weight.view(groups, rows, cols)[group], bias[group], case)
        ran += 1
    assert ran >= 4


@pytest.mark.parametrize("block_tokens", [0, 8, 16, 32, 64, 128, 192])
def test_mixed_experts_equal_their_separate_steps(layout, block_tokens):
    groups, inner, hidden, ran = 5, 176, 528, 0
    (up, up_matrix), (down, down_matrix) = (
        packed("normal", groups * 2 * inner, hidden, layout),
        packed("normal", groups * hidden, inner, layout),
    )
    for tokens, chosen, id_type in [(1, 9, torch.int64), (1, 4, torch.int64), (150, 9, torch.int32)]:
        x, ids = inputs(tokens, hidden), routed(tokens * chosen, groups).view(tokens, chosen).to(id_type)
        weights, expected = random(tokens, chosen).float(), 0
        for group in range(groups):
            gate, scaled = (x.double() @ up.view(groups, -1, hidden)[group].double().T).bfloat16().chunk(2, -1)
            result = ((F.silu(gate) * scaled).double() @ down.view(groups, hidden, -1)[group].double().T).bfloat16()
            expected += (weights * (ids == group)).sum(1, keepdim=True) * result
        for form, multicast in itertools.product([(0, 0), *FORMS], (False, True)):
            with planning.forced("wgmma", block_tokens, *form, multicast=multicast):
                first, second = (mix_experts(x, up_matrix, down_matrix, groups, ids, weights) for _ in range(2))
            if first is not None:
                assert ((first - expected).norm(dim=1) <= 0.005 * expected.norm(dim=1)).all(), (tokens, form, multicast)
                assert torch.equal(bits(first), bits(second))
                ran += 1
    assert ran >= 4


@pytest.mark.parametrize("id_type", [torch.int32, torch.int64])
def test_one_token_gives_the_same_bits_unsorted(layout, id_type):
    (_, up), (_, down) = packed("normal", 6 * 352, 528, layout), packed("normal", 6 * 528, 176, layout)
    x, ids, weights = inputs(1, 528), torch.tensor([[5, -1, 0, 6, 5, 2]], dtype=id_type).cuda(), random(1, 6).float()
    with planning.forced("wgmma", 8):  # which makes it sort
        expected = mix_experts(x, up, down, 6, ids, weights)
    assert expected.any() and torch.equal(bits(mix_experts(x, up, down, 6, ids, weights)), bits(expected))
