"""Architectures that take another path through an engine than Llama does."""

from functools import partial

import pytest

from engines.checks import BITFOLD, assert_close, assert_same, logged_bytes, need_gpu

ATTENTION = {
    "hybrid": {"vllm": ("hybrid", ""), "sglang": ("delta", "--linear-attn-backend triton --max-mamba-cache-size 64")},
    "latent": {"vllm": ("latent", "--attention-backend TRITON_MLA"), "sglang": ("latent", "")},
}


@pytest.mark.parametrize("kind", ATTENTION)
def test_other_kinds_of_attention(engine, tiny, kind):
    need_gpu(engine)
    model, flags = ATTENTION[kind][engine.name]
    serve = partial(engine.serve, tiny(model))
    bf16, exact = serve(flags), serve(f"{BITFOLD} {flags}", BITFOLD_EXACT="1")
    fused = serve(f"{BITFOLD} {flags}", mode="graphs")
    assert_same(exact, bf16)
    assert_close(fused, bf16)


def test_mixtral_runs_only_the_chosen_experts(engine, tiny):
    run = engine.serve(tiny("mixtral"), BITFOLD)
    assert_close(run, engine.serve(tiny("mixtral")))
    assert [worker["class"] for worker in run.workers] == ["MixtralForCausalLM"]
    assert run.calls["grouped_product"]


def test_gemma_with_shared_keys_and_values(engine, tiny):
    run = engine.serve(tiny("gemma"), BITFOLD, BITFOLD_EXACT="1")
    assert_same(run, engine.serve(tiny("gemma")))
    assert {"model.embed_tokens.weight", "model.embed_tokens_per_layer.weight"} <= set(run.workers[0]["packed"])


def test_sglang_sets_aside_the_experts_scratch(engine, tiny):
    if engine.name != "sglang":
        pytest.skip("vLLM's profiling run measures it")
    run = engine.serve(tiny("moe"), BITFOLD, BITFOLD_EXACT="1")
    assert logged_bytes(run, "set aside") == 2 * 4 * 3 * 128 * 256  # one layer's experts, in bf16


def test_sglang_ranks_allocate_alike_in_the_symmetric_pool(engine):
    if engine.name != "sglang":
        pytest.skip("vLLM copies into its symmetric buffers")
    engine.run_script("symmetric_pool.py")
