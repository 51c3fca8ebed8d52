"""The CUDA kernels, through the C API, in every block shape that the planner can choose."""

import itertools

import pytest
import torch

import bitfold
from bitfold._core import abi, native
from bitfold._core.routes import planning
from bitfold._core.routes.grouped import run_grouped, scratch_bytes
from bitfold.errors import ArgumentError
from support import samples
from support.kernels import (
    POISON,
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

pytestmark = pytest.mark.gpu

LAYOUTS = ["compact", "fast"]
SHAPES = [*samples.EDGE_SHAPES, (48, 3420), (33, 4304), (1000, 1100), (5027, 96)]


def unpack(matrix, first, count, shift=0):
    field = poisoned(count * matrix.cols + 16)
    abi.unpack(matrix, first, count, field[shift:].data_ptr(), native.context(matrix.device))
    end = shift + count * matrix.cols
    assert (bits(field[:shift]) == POISON).all() and (bits(field[end:]) == POISON).all()
    return field[shift:end].view(count, matrix.cols)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_unpack_gives_every_kind_of_value_back(layout):
    for kind in samples.VALUES:
        weight, matrix = packed(kind, 608, 800, layout)
        assert torch.equal(bits(unpack(matrix, 0, 608)), bits(weight)), kind


@pytest.mark.parametrize("layout", LAYOUTS)
def test_row_ranges_and_lookups(layout):
    for rows, cols in SHAPES:
        weight, matrix = packed("heavy_tails", rows, cols, layout)
        for first, count, shift in [(0, rows, 0), (rows // 3, rows - rows // 2, 1), (rows - 1, 1, 0)]:
            assert torch.equal(bits(unpack(matrix, first, count, shift)), bits(weight[first : first + count]))
        ids = torch.tensor([rows - 1, 0, rows // 2, rows // 2, -1, rows, 2**40], device="cuda")
        out = poisoned(len(ids), cols)
        abi.lookup(matrix, ids.data_ptr(), len(ids), out.data_ptr(), native.context(matrix.device))
        assert torch.equal(bits(out[:4]), bits(weight[ids[:4]])), (rows, cols)
        assert out[4:].isnan().all() and (bits(out[4:]) != POISON).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_hot_rows_read_every_finite_weight_exactly(layout):
    ones = torch.eye(800, dtype=torch.bfloat16, device="cuda")
    for kind in samples.FINITE:
        weight, matrix = packed(kind, 608, 800, layout)
        assert matrix.layout == abi.LAYOUTS[layout], kind
        for route, block_tokens in itertools.product(routes(), (8, 64, 128, 256)):
            y = product(matrix, ones, abi.Options(route, block_tokens=block_tokens))
            assert torch.equal(bits(y + 0), bits(weight.T + 0)), (kind, route)  # a sum cannot keep the sign of a zero


@pytest.mark.parametrize("layout", LAYOUTS)
def test_planned_products_of_any_shape(layout):
    for rows, cols in SHAPES:
        weight, matrix = packed("normal", rows, cols, layout)
        bias = random(rows)
        for tokens, shift in [(1, 0), (3, 1), (17, 0), (65, 0), (65, 3), (300, 0)]:
            x = inputs(tokens, cols, shift)
            y = product(matrix, x, abi.Options(), bias, margin=2 + shift)
            assert_close(y, x, weight, bias, (rows, cols, tokens, shift))


@pytest.mark.parametrize("shape", [(3, 5), (5001, 16), (8, 17000), (19, 4099), (1234, 1040), (9000, 72)])
def test_plain_packs_multiply_at_any_length_and_alignment(shape):
    weight, matrix = packed("finite_bits", *shape, "compact")
    assert matrix.layout == abi.LAYOUT_PLAIN
    bias = random(shape[0])
    for tokens, shift in [(1, 0), (8, 1), (9, 0), (33, 0), (70, 3), (2200, 0)]:
        x = inputs(tokens, shape[1], shift)
        y = product(matrix, x, abi.Options(), bias, margin=2 + shift)
        assert_close(y, x, weight, bias, (tokens, shift))
        assert_close(bitfold.linear(x, matrix.owner, bias), x, weight, bias, (tokens, shift))


def test_a_long_input_does_not_copy_a_plain_pack():
    weight, matrix = packed("finite_bits", 8192, 1040, "compact")
    x = random(100, 1040)
    bitfold.linear(x, matrix.owner)  # cuBLAS takes its workspace
    torch.cuda.reset_peak_memory_stats()
    bitfold.linear(x, matrix.owner)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < weight.nbytes / 2


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("block_tokens", [8, 16, 32, 64, 96, 128, 160, 192, 224, 256])
def test_every_block_shape(layout, block_tokens):
    weight, matrix = packed("normal", 600, 2336, layout)
    x, bias, ran = inputs(block_tokens + 3, 2336), random(600), 0
    forms = [(16, 8), (48, 3), (64, 1), (64, 4), (128, 1), (128, 2), (192, 1), (256, 1)]
    for route, (block_rows, teams), blocks in itertools.product(routes(), forms, (1, 7, 20, 30, 132)):
        options = abi.Options(route, 0, block_tokens, block_rows, teams, blocks)
        try:
            abi.plan_product(matrix, len(x), options)
        except ArgumentError:  # too large for this route or this GPU
            continue
        y, case = product(matrix, x, options, bias), (route, block_rows, teams, blocks)
        assert_close(y, x, weight, bias, case)
        assert torch.equal(bits(y), bits(product(matrix, x, options, bias))), case
        ran += 1
    assert ran or (block_tokens not in (8, 16, 32, 64, 128, 256) and routes() == [abi.ROUTE_MMA])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_steps_beyond_a_ragged_width_add_nothing(layout):
    weight, matrix = packed("normal", 640, 1040, layout)
    forms = {abi.ROUTE_MMA: [(8, 3), (64, 1)], abi.ROUTE_WGMMA: [(8, 3), (32, 2), (64, 2), (256, 1)]}
    for route, block_tokens, teams in [(each, *form) for each in routes() for form in forms[each]]:
        x = inputs(block_tokens, 1040)
        options = abi.Options(route, 0, block_tokens, 64, teams)
        assert product(matrix, torch.full_like(x, torch.nan), options).isnan().all()  # and leaves NaNs in shared memory
        assert_close(product(matrix, x, options), x, weight, case=(route, block_tokens))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_overlapped_products_see_each_others_results(layout):
    weight, _ = packed("normal", 2048, 2048, layout)
    pack = bitfold.pack(weight, layout)
    for tokens in (1, 40):

        def chain(x, wait):
            for _ in range(12):
                x = bitfold.linear(x, pack)
                wait()
            return x

        x, graph = random(tokens, 2048), torch.cuda.CUDAGraph()
        expected = chain(x, torch.cuda.synchronize)
        with torch.cuda.graph(graph):
            y = chain(x, lambda: None)
        for _ in range(3):
            graph.replay()
            assert torch.equal(bits(y), bits(expected))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("kind", "groups", "rows", "cols", "tokens", "repeat"),
    [
        ("normal", 16, 96, 768, 1, 4),
        ("normal", 16, 96, 768, 33, 4),
        ("normal", 5, 77, 300, 9, 2),
        ("normal", 3, 64, 512, 700, 3),
        ("normal", 4, 3, 5, 6, 1),
        ("dead_rows_and_columns", 16, 96, 800, 33, 4),
        ("finite_bits", 5, 77, 264, 9, 2),
    ],
)
def test_grouped_products(layout, kind, groups, rows, cols, tokens, repeat):
    weight, matrix = packed(kind, groups * rows, cols, layout)
    x, bias, count = inputs(tokens, cols), random(groups, rows), tokens * repeat
    ids = torch.randint(-1, groups + 1, (count,), generator=torch.Generator().manual_seed(1)).cuda()
    y, context = poisoned(count + 1, rows), native.context(matrix.device)
    abi.grouped_product(
        matrix,
        groups,
        ids.data_ptr(),
        count,
        x.data_ptr(),
        x.stride(0),
        repeat,
        bias.data_ptr(),
        y.data_ptr(),
        None,
        context,
    )
    assert (bits(y[-1]) == POISON).all()
    assert (bits(y[:-1][(ids < 0) | (ids >= groups)]) == 0).all()
    for group in range(groups):
        pairs = (ids == group).nonzero().squeeze(1)
        assert_close(y[pairs], x[pairs // repeat], weight.view(groups, rows, cols)[group], bias[group], group)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("block_tokens", [0, 32, 128])
@pytest.mark.parametrize(("groups", "rows"), [(300, 32), (7, 208)])
def test_many_tokens_sorted_by_expert(layout, block_tokens, groups, rows):
    cols, tokens, repeat = 552, 3000, 4
    weight, matrix = packed("normal", groups * rows, cols, layout)
    x, ids = random(tokens, cols), routed(tokens * repeat, groups).clamp(0, groups - 1)
    torch.cuda.reset_peak_memory_stats()
    with planning.forced("mma" if block_tokens else "auto", block_tokens):
        allowed = scratch_bytes(matrix, groups, len(ids))
        y = run_grouped(x, matrix.owner.blob, matrix.owner._store.header, groups, ids, None)
    assert 0 < torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= allowed + (2 << 20)
    for group in (0, 1, groups // 2, groups - 1):
        pairs = (ids == group).nonzero().squeeze(1)
        assert_close(y[pairs], x[pairs // repeat], weight.view(groups, rows, cols)[group], case=group)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_last_rows_of_a_pack_over_four_gigabytes(layout):
    rows, cols = 800_000, 4096
    if torch.cuda.mem_get_info()[0] < 14e9:
        pytest.skip("needs 14 GB of GPU memory")
    weight = torch.empty(rows, cols, dtype=torch.bfloat16, device="cuda").normal_(std=0.02)
    pack, last = bitfold.pack(weight, layout), weight[-100:].clone()
    del weight
    matrix, x = native.matrix(pack.blob, pack._store.header), inputs(2, cols)
    assert torch.equal(bits(unpack(matrix, rows - 100, 100)), bits(last))
    for route in routes():
        assert_close(product(matrix, x, abi.Options(route))[:, -100:], x, last)
