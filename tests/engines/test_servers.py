"""Real vLLM and SGLang servers, each compared with the same engine on bf16."""

import re
import shutil
from pathlib import Path

import pytest

from engines.checks import (
    BITFOLD,
    assert_close,
    assert_same,
    assert_small_kernels_are_ours,
    held,
    logged_bytes,
    need_gpu,
)

UNSUPPORTED = {
    "loader": dict.fromkeys(("vllm", "sglang"), ("--load-format dummy",) * 2),
    "swapping": {
        "vllm": ("--ubatch-size 2 --all2all-backend deepep_low_latency", "--enable-dbo or --ubatch-size"),
        "sglang": ("--tp-size 2 --dwdp-size 2", "--dwdp-size"),
    },
}
INVARIANT = {
    "vllm": ("", {"VLLM_BATCH_INVARIANT": "1"}),
    "sglang": ("--enable-deterministic-inference --attention-backend triton", {}),
}


def test_smollm2_in_default_mode(engine, real_model):
    bf16 = engine.serve(real_model)
    run = engine.serve(real_model, "--layout compact", ("streams", 32), through_bitfold=True)
    assert "Paris" in run["text"]
    assert_close(run, bf16)
    assert_small_kernels_are_ours(run)
    assert run["addresses"] == ["127.0.0.1"]

    print(f"weights held: {held(run):,} bytes, against {held(bf16):,}")
    assert 0.6 * held(bf16) < held(run) <= 0.7 * held(bf16)
    assert logged_bytes(run, "saved") == pytest.approx(held(bf16) - held(run), rel=0.02)

    assert [(stream["finish"], stream["tokens"]) for stream in run["streams"]] == [("length", 8)] * 32
    assert all(stream["text"] for stream in run["streams"])


def test_an_engine_that_does_not_ask_for_bitfold_does_not_load_it(engine, real_model):
    bf16 = engine.serve(real_model)
    assert "Paris" in bf16["text"]
    assert [worker["bitfold_loaded"] for worker in bf16.workers] == [False]


def test_smollm2_in_exact_mode(engine, real_model):
    run = engine.serve(real_model, BITFOLD, BITFOLD_EXACT="1")
    assert_same(run, engine.serve(real_model))
    # vLLM's profiling run measures the unpacked head. SGLang has no such run.
    assert logged_bytes(run, "set aside") == (2 * 49152 * 576 if engine.name == "sglang" else 0)
    assert engine.device == "cuda" or not run.calls["while_reserving"]


def test_packed_folder_needs_no_flag_and_keeps_its_layout(engine, real_model, packed):
    run = engine.serve(packed(real_model, "fast"), BITFOLD_EXACT="1", BITFOLD_VERIFY="1")
    assert_same(run, engine.serve(real_model))
    assert 0.74 < held(run) / held(engine.serve(real_model)) < 0.77


def test_moe_in_exact_mode(engine, tiny):
    assert_same(engine.serve(tiny("moe"), BITFOLD, BITFOLD_EXACT="1"), engine.serve(tiny("moe")))


def test_an_fp32_head_stays_the_engines_own(engine, tiny):
    run = engine.serve(tiny("fp32_head"), BITFOLD, BITFOLD_EXACT="1")
    assert_same(run, engine.serve(tiny("fp32_head")))
    packed = run.workers[0]["packed"]
    assert "model.embed_tokens.weight" in packed and "lm_head.weight" not in packed


def test_batch_invariance_needs_exact_mode(engine, tiny):
    flag, variables = INVARIANT[engine.name]
    run = engine.serve(tiny("moe"), f"{BITFOLD} {flag}", **variables)
    assert run.answers["status"]
    assert "own products: Bitfold's sum in an order that depends on the batch" in run.log


def test_batch_invariance_in_exact_mode(engine, tiny):
    need_gpu(engine)
    model, (flag, variables) = tiny("moe"), INVARIANT[engine.name]
    run = engine.serve(model, f"{BITFOLD} {flag}", BITFOLD_EXACT="1", **variables)
    assert_same(run, engine.serve(model, flag, **variables))


def test_missing_tensors_stop_the_start(engine, tiny, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(tiny("untied"), tmp_path / "holes")
    tensors = load_file(folder / "model.safetensors")
    for name in ("0.self_attn.k_proj.weight", "1.self_attn.v_proj.bias", "1.input_layernorm.weight"):
        del tensors[f"model.layers.{name}"]
    save_file(tensors, folder / "model.safetensors")
    run = engine.serve(str(folder), BITFOLD)
    assert run.answers["status"]
    assert (
        "no values for 25.0% of model.layers.0.self_attn.qkv_proj.weight, model.layers.1.input_layernorm.weight, "
        "25.0% of model.layers.1.self_attn.qkv_proj.bias."
    ) in run.log


def test_a_flipped_bit_stops_the_start(engine, tiny, packed, tmp_path):
    file = Path(shutil.copytree(packed(tiny("tied")), tmp_path / "flipped"), "model.safetensors")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 4
    file.write_bytes(data)
    run = engine.serve(str(file.parent), BITFOLD)
    assert run.answers["status"]
    assert re.search(r"Tensor model\.\S+ in \S+ is damaged", run.log)


@pytest.mark.parametrize("kind", UNSUPPORTED)
def test_an_unsupported_setting_stops_the_start(engine, tiny, kind):
    flags, named = UNSUPPORTED[kind][engine.name]
    run = engine.serve(tiny("tied"), f"{BITFOLD} {flags}")
    assert run.answers["status"]
    assert f"Bitfold does not support {named}" in run.log
