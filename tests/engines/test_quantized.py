"""The bf16 that is left in a quantized checkpoint, against the same engine without Bitfold."""

import pytest

from engines.checks import assert_close, assert_same, held, logged_bytes, need_gpu

LAYERS = [f"model.layers.{layer}.self_attn.{name}_proj.weight" for layer in (0, 1) for name in ("qkv", "o")]
REMAINDER = {"model.embed_tokens.weight", "lm_head.weight", *LAYERS}


@pytest.fixture(autouse=True)
def only_vllm(engine):
    if engine.name != "vllm":
        pytest.skip("only vLLM packs a remainder")


@pytest.fixture(params=["untied-fp8", "untied-compressed-tensors", "moe-fp8"])
def checkpoint(request, engine, tiny):
    base, _, method = request.param.partition("-")
    if base == "moe":
        need_gpu(engine)
    return tiny("fp8", base, method)


def test_quantized_checkpoint_in_exact_mode(engine, checkpoint):
    run = engine.serve(checkpoint, BITFOLD_REMAINDER="1", BITFOLD_EXACT="1")
    assert_same(run, engine.serve(checkpoint))
    assert set(run.workers[0]["packed"]) == REMAINDER


def test_quantized_checkpoint_through_bitfold_serve(engine, checkpoint):
    run = engine.serve(checkpoint, "--layout compact", mode=engine.usual_mode, through_bitfold=True)
    theirs = engine.serve(checkpoint)
    assert_close(run, theirs)
    assert set(run.workers[0]["packed"]) == REMAINDER
    assert not run.calls["sum_norm"] and not run.calls["grouped_product"]

    remainder_bytes = 2 * 256 * (2 * 320 + 2 * (512 + 256))  # the vocabulary is padded
    print(f"saved {held(theirs) - held(run):,} of {remainder_bytes:,} bytes")
    assert logged_bytes(run, "saved") > 0.3 * remainder_bytes
    assert held(theirs) - held(run) > 0.3 * remainder_bytes


def test_a_remainder_needs_a_quantized_checkpoint(engine, tiny):
    run = engine.serve(tiny("untied"), BITFOLD_REMAINDER="1")
    assert run.answers["status"]
    assert "BITFOLD_REMAINDER is for quantized checkpoints" in run.log
