"""Each instruction set that this processor runs, against the reference decoder and fp64."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from bitfold import BitfoldError
from bitfold._core import abi
from bitfold._core.native import best_layout
from support import packing, reference, samples
from support.forge import forge
from support.samples import to_bits, to_floats

FORGED = [(abi.LAYOUT_COMPACT, flags) for flags in (0, 1)] + [(abi.LAYOUT_FAST, flags) for flags in (0, 1, 2, 3)]
layouts = pytest.mark.parametrize("layout", packing.LAYOUTS)


def load_with(setting, folder):
    """The library reads BITFOLD_CPU once, so each setting needs a copy of its own."""
    copy = shutil.copy(abi.library_path(), folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BITFOLD_CPU", setting)
        patch.setattr(abi, "library_path", lambda: Path(copy))
        library = abi.library.__wrapped__()
        library.bitfold_cpu_kernels()
    return library


@pytest.fixture(scope="module", params=["portable", "avx2", "avx512", "neon"])
def kernels(request, tmp_path_factory):
    library = load_with(request.param, tmp_path_factory.mktemp(request.param))
    if library.bitfold_cpu_kernels().decode() != request.param:
        assert request.param != "portable"
        pytest.skip(f"this processor has no {request.param}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(abi, "library", lambda: library)
        yield request.param


def product(data, x, bias=None, threads=1):
    matrix = packing.validate(data)
    y = np.full((len(x), matrix.rows), 0xDEAD, np.uint16)
    context, bias_address = abi.Context(threads=threads), None if bias is None else bias.ctypes.data
    abi.product(matrix, x.ctypes.data, matrix.cols, len(x), bias_address, y.ctypes.data, matrix.rows, None, context)
    return y


def activations(tokens, cols):
    return to_bits(np.random.default_rng(tokens).standard_normal((tokens, cols)))


def assert_close(y, x, weights):
    """Within one bf16 step of the result plus 2^-18 of the sum of |x w|."""
    x, weights = to_floats(x).astype(np.float64), to_floats(weights).astype(np.float64)
    exact = x @ weights.T
    step = np.exp2(np.floor(np.log2(np.maximum(np.abs(exact), 2.0**-126))) - 7)
    assert (np.abs(to_floats(y) - exact) <= step + 2.0**-18 * (np.abs(x) @ np.abs(weights).T)).all()


def test_auto_takes_fast_where_compact_is_slow_and_there_is_room(kernels, monkeypatch):
    def chosen(gpus, free_bytes):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        return best_layout(torch.device("cpu"), 10**9, free_bytes)

    assert chosen(0, 2 * 10**9) == ("compact" if kernels == "avx512" else "fast")
    assert chosen(0, 15 * 10**8) == chosen(1, 2 * 10**9) == "compact"


@pytest.mark.parametrize(("layout", "flags"), FORGED)
@pytest.mark.parametrize("shape", [(48, 800), (21, 301)])
def test_packs_at_the_limits_of_the_format_decode_as_the_reference(kernels, layout, flags, shape):
    data = forge(layout, *shape, flags, seed=flags)
    assert np.array_equal(packing.unpack(data), reference.decode(data))


@layouts
def test_every_kind_of_weights_round_trips(kernels, layout):
    for kind in samples.VALUES:
        weights = samples.make(kind, 63, 1050)
        assert np.array_equal(packing.unpack(packing.pack(weights, layout)), weights), kind


@layouts
def test_products_are_close_to_fp64(kernels, layout):
    for i, kind in enumerate(samples.FINITE):
        weights, x = samples.make(kind, 47, 1117), activations(1 + i % 14, 1117)
        assert_close(product(packing.pack(weights, layout), x), x, weights)


@pytest.mark.parametrize("misalignment", [0, 1])
def test_an_output_larger_than_the_caches_is_written_exactly(misalignment):
    weights = np.tile(samples.make("normal", 83, 4128), (50, 1))
    data, wanted = packing.pack(weights, "fast"), weights[5:-3].ravel()
    memory = np.full(wanted.size + 128, 0xDEAD, np.uint16)
    start = 32 + -memory.ctypes.data % 64 // 2 + misalignment
    abi.unpack(packing.validate(data), 5, len(weights) - 8, memory[start:].ctypes.data, abi.Context(threads=2))
    before, out, after = np.split(memory, [start, start + wanted.size])
    assert np.array_equal(out, wanted) and (before == 0xDEAD).all() and (after == 0xDEAD).all()


def test_a_long_sum_that_cancels_stays_close(kernels):
    weights, x = np.full((16, 1 << 16), 0x3FAB, np.uint16), np.full((1, 1 << 16), 0x3FD5, np.uint16)
    x[:, 1 << 15 :] |= 0x8000
    assert_close(product(packing.pack(weights, "fast"), x), x, weights)


@layouts
@pytest.mark.parametrize("flushing", [False, True])
def test_one_hot_activations_return_every_finite_weight(kernels, layout, flushing):
    weights = samples.make("every_pattern", 256, 256)
    weights[(weights & 0x7F80 == 0x7F80) | (weights == 0x8000)] = 0  # as in torch, -0 plus the other zeros is +0
    data, x = packing.pack(weights, layout), to_bits(np.eye(256))
    torch.set_flush_denormal(flushing)
    try:
        results = [product(data, x[:tokens]) for tokens in (1, 5, 256)]
    finally:
        torch.set_flush_denormal(False)
    for y in results:
        assert np.array_equal(y, weights.T[: len(y)])


@pytest.mark.parametrize("tokens", [1, 4, 9])
@pytest.mark.parametrize(("weight", "value"), [(2.0**-130, 2.0**20), (2.0**20, 2.0**-130), (2.0**-65, 2.0**-65)])
def test_subnormal_factors_and_results_count(kernels, tokens, weight, value):
    weights, x = samples.make("normal", 32, 512), np.zeros((tokens, 512), np.uint16)
    weights[20, 7], x[-1, 7] = to_bits([weight, value])
    assert product(packing.pack(weights, "fast"), x)[-1, 20] == to_bits([weight * value])[0]


@layouts
@pytest.mark.parametrize("tokens", [1, 3, 8])
def test_infinities_and_nans_go_where_they_do_in_fp64(kernels, layout, tokens):
    weights, x = samples.make("normal", 47, 1117), activations(8, 1117)
    weights[3, -1], weights[17, 0], weights[46, 5], weights[30, -1] = 0x7F80, 0xFFA5, 0xFF80, 0
    x[1, -1], x[2, 5], x[7, 1116] = 0xFF80, 0, 0x7FC1
    with np.errstate(invalid="ignore"):
        exact = (to_floats(x[:tokens, None]).astype(np.float64) * to_floats(weights)).sum(2)
    y = to_floats(product(packing.pack(weights, layout), x[:tokens]))
    for where in (np.isnan, np.isposinf, np.isneginf):
        assert np.array_equal(where(y), where(exact))


def test_a_tokens_result_depends_on_neither_layout_nor_threads_nor_other_tokens(kernels):
    weights, x, bias = samples.make("normal", 300, 1300), activations(20, 1300), activations(1, 300)
    wanted = product(packing.pack(weights, "fast"), x, bias)
    data = packing.pack(weights, "compact")
    for tokens, threads in [(1, 0), (2, 2), (6, 3), (7, 5), (20, 64)]:
        assert np.array_equal(product(data, x[:tokens], bias, threads), wanted[:tokens])


def test_a_matrix_without_columns_gives_the_bias(kernels):
    data, bias = packing.pack(np.zeros((40, 0), np.uint16), "fast"), activations(1, 40)
    for tokens in (1, 9):
        assert np.array_equal(product(data, np.zeros((tokens, 0), np.uint16), bias), bias.repeat(tokens, 0))


@pytest.mark.parametrize("bad", [-1, 40])
def test_a_lookup_out_of_range_writes_nothing(bad):
    data = packing.pack(samples.make("normal", 40, 512), "compact")
    ids, out = np.array([0, bad], np.int64), np.zeros((2, 512), np.uint16)
    with pytest.raises(BitfoldError, match=f"{bad}"):
        abi.lookup(packing.validate(data), ids.ctypes.data, 2, out.ctypes.data)
    assert not out.any()


def test_an_unknown_instruction_set_is_refused(tmp_path):
    data, out = packing.pack(samples.make("normal", 16, 32), "fast"), ctypes.create_string_buffer(64)
    library = load_with("sse9", tmp_path)
    assert library.bitfold_unpack(packing.validate(data), 0, 1, out, None) == abi.BAD_ARGUMENT
    assert b"BITFOLD_CPU" in library.bitfold_last_error()


@pytest.fixture(scope="module")
def native_test(tmp_path_factory):
    program, library = tmp_path_factory.mktemp("native") / "cpu_test", abi.library_path()
    source = Path(__file__).parent / "cpu_test.cpp"
    flags = ["-std=c++17", "-O1", f"-I{abi.header_path().parent}", f"-Wl,-rpath,{library.parent}"]
    subprocess.run(["c++", *flags, source, library, "-o", program], check=True)
    return program


@pytest.mark.slow
def test_sums_follow_the_documented_order(kernels, native_test):
    done = subprocess.run([native_test], env=os.environ | {"BITFOLD_CPU": kernels}, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith(f"{kernels}:"), done.stdout
