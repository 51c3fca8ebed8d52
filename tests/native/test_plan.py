"""The planner, for GPUs that need not be present."""

import itertools
import subprocess

import pytest

from bitfold._core import abi
from bitfold.errors import ArgumentError
from support.c_header import ROOT
from support.reference import COLUMN_SHIFTS


def gpu(capability, multiprocessors, shared_kib, gigabytes_a_second):
    return abi.DeviceInfo(b"", capability, multiprocessors, shared_kib * 1024, 1, 24 << 30, gigabytes_a_second * 10**9)


H100, A100, RTX4090, B200 = (
    gpu(90, 132, 227, 3352),
    gpu(80, 108, 163, 2039),
    gpu(89, 128, 99, 1008),
    gpu(100, 148, 227, 8000),
)
GPUS = {"H100": H100, "H100 slice": gpu(90, 16, 227, 400), "A100": A100, "RTX 4090": RTX4090, "B200": B200}
SHAPES = [(16, 32), (50257, 96), (960, 2560), (4096, 4096), (4304, 3420), (24576, 4096), (248320, 5120), (17, 10**6)]
TOKENS = [1, 3, 8, 9, 17, 33, 64, 65, 128, 300, 513, 8192]
PACKS = [  # layout, flags and largest side
    (abi.LAYOUT_COMPACT, 0, 384),
    (abi.LAYOUT_COMPACT, COLUMN_SHIFTS, 512),
    (abi.LAYOUT_FAST, 0, 0),
    (abi.LAYOUT_FAST, COLUMN_SHIFTS, 120),
]


def plan(device, shape, tokens, pack=PACKS[0], **options):
    matrix = abi.Matrix(None, 0, *shape, 0, *pack)
    return abi.plan_product_for(device, matrix, tokens, abi.Options(**options))


@pytest.mark.parametrize("name", GPUS)
def test_every_problem_has_a_fused_plan_that_fits(name):
    device = GPUS[name]
    for shape, tokens, pack in itertools.product(SHAPES, TOKENS, PACKS):
        chosen = plan(device, shape, tokens, pack)
        assert chosen.route == (abi.ROUTE_WGMMA if device.capability == 90 else abi.ROUTE_MMA)
        assert 0 < chosen.shared_bytes <= device.shared_bytes
        assert 0 < chosen.blocks <= device.multiprocessors
        assert chosen.block_rows // 16 * chosen.teams <= 16
        assert (chosen.workspace_bytes > 0) == (chosen.launches == 2)
        assert chosen.workspace_bytes <= 256 << 20


def test_the_mma_route_keeps_to_99_kib_on_any_gpu():
    for shape, tokens, pack in itertools.product(SHAPES, TOKENS, PACKS):
        chosen = plan(H100, shape, tokens, pack, route=abi.ROUTE_MMA)
        assert chosen.route == abi.ROUTE_MMA and chosen.shared_bytes <= 99 * 1024


@pytest.mark.parametrize("name", GPUS)
def test_only_long_inputs_unpack_and_in_bounded_slices(name):
    for shape, pack in itertools.product(SHAPES, PACKS):
        assert plan(GPUS[name], shape, 64, pack, flags=abi.ALLOW_UNPACK).route != abi.ROUTE_UNPACK
        rows = plan(GPUS[name], shape, 8192, pack, route=abi.ROUTE_UNPACK, flags=abi.ALLOW_UNPACK).slice_rows
        assert 0 < rows <= shape[0] and rows * shape[1] * 2 <= 256 << 20
    assert plan(GPUS[name], (24576, 4096), 8192, flags=abi.ALLOW_UNPACK).route == abi.ROUTE_UNPACK


@pytest.mark.parametrize(("layout", "usual"), [(abi.LAYOUT_COMPACT, 11), (abi.LAYOUT_FAST, 12)])
def test_packs_that_decode_slowly_unpack_at_fewer_tokens(layout, usual):
    def first_to_unpack(flags, bits):
        matrix = abi.Matrix(None, 4096 * 4096 * bits // 8, 4096, 4096, 0, layout, flags, 100)
        options = abi.Options(flags=abi.ALLOW_UNPACK)
        routes = {n: abi.plan_product_for(H100, matrix, n, options).route for n in range(64, 65536, 64)}
        return min(n for n, route in routes.items() if route == abi.ROUTE_UNPACK)

    assert first_to_unpack(0, usual) > first_to_unpack(COLUMN_SHIFTS, usual) > first_to_unpack(0, 16) > 256


def test_a_plain_pack_of_few_long_rows_goes_to_a_blas_if_there_is_one():
    plain = abi.LAYOUT_PLAIN, 0, 0
    assert plan(H100, (8, 65536), 1, plain, flags=abi.ALLOW_UNPACK).route == abi.ROUTE_UNPACK
    assert plan(H100, (8, 65536), 1, plain).route == abi.ROUTE_PLAIN
    assert plan(H100, (8, 4096), 1, plain, flags=abi.ALLOW_UNPACK).route == abi.ROUTE_PLAIN


@pytest.mark.parametrize("shape", [(6144, 4096), (4096, 4096), (4096, 12288), (1024, 28672)])
def test_short_matrices_still_fill_a_gpu_with_fast_memory(shape):
    for device, tokens in itertools.product((H100, A100), (1, 16, 64)):
        assert plan(device, shape, tokens).blocks >= device.multiprocessors * 0.6


@pytest.mark.parametrize("tokens", [448, 896])
def test_hopper_multiplies_no_padding_where_a_block_of_tokens_divides_the_input(tokens):
    assert tokens % plan(H100, (24576, 4096), tokens, PACKS[2]).block_tokens == 0


@pytest.mark.parametrize("tokens", [800, 960, 1400, 1800])
def test_stream_k_does_not_read_weights_larger_than_l2_many_times_over(tokens):
    assert plan(H100, (4096, 12288), tokens, PACKS[2]).launches == 1


def test_attentions_runs_cover_every_page(tmp_path):
    source = ROOT / "tests/native/attention_schedule_test.cpp"
    includes = [f"-I{ROOT / 'csrc'}", f"-I{ROOT / 'include'}"]
    subprocess.run(["c++", "-std=c++17", "-O1", *includes, source, "-o", tmp_path / "walk"], check=True)
    assert subprocess.check_output([tmp_path / "walk"], text=True).startswith("0 wrong")


def test_schedules_cover_every_token_and_weight(tmp_path):
    sources = [ROOT / "tests/native/schedule_test.cpp", *(ROOT / "csrc/plan").glob("*.cpp")]
    includes = [f"-I{ROOT / 'csrc'}", f"-I{ROOT / 'include'}"]
    subprocess.run(["c++", "-std=c++17", "-O1", *includes, *sources, "-o", tmp_path / "walk"], check=True)
    said = subprocess.run([tmp_path / "walk"], capture_output=True, text=True).stdout
    plain, gated, normed = map(int, said.split())
    assert plain > 250 and gated > 50 and normed > 10


def test_forced_fields_are_kept():
    forced = {"route": abi.ROUTE_WGMMA, "block_tokens": 64, "block_rows": 128, "teams": 2, "blocks": 64}
    chosen = plan(H100, (4096, 4096), 5, **forced)
    assert {name: getattr(chosen, name) for name in forced} == forced


@pytest.mark.parametrize(
    ("device", "options"),
    [
        (A100, {"route": abi.ROUTE_WGMMA}),
        (H100, {"route": abi.ROUTE_PLAIN}),
        (H100, {"block_tokens": 24}),
        (H100, {"block_rows": 40}),
        (H100, {"block_rows": 256, "teams": 2}),
        (H100, {"blocks": 10**6}),
    ],
)
def test_what_cannot_run_is_refused(device, options):
    with pytest.raises(ArgumentError):
        plan(device, (4096, 4096), 8, **options)
