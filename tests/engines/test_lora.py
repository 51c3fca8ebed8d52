"""Adapters: one given at the start and one loaded later, alone and in one batch with the base model."""

import pytest

from engines.checks import BITFOLD, assert_close, assert_same, assert_scores_close, assert_steps_close, errors, need_gpu

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
LINEAR = (*ATTENTION, "gate_proj", "up_proj", "down_proj")
DENSE = {"vllm": LINEAR, "sglang": (*LINEAR, "lm_head")}  # vLLM cannot score a prompt with an adapted head
# With a slot to spare: on a CPU, vLLM gives requests for the base model whatever is in the last one.
FLAGS = {
    "vllm": "--enable-lora --max-lora-rank 8 --max-loras 3 --lora-modules first=",
    "sglang": "--enable-lora --max-lora-rank 8 --max-loras-per-batch 3 --lora-paths first=",
}


@pytest.fixture
def serve(engine, tiny):
    def start(model, targets, flags="", mode="graphs", **variables):
        first, second = (tiny("adapter", tiny(model), targets, seed) for seed in (1, 2))
        flags = f"{FLAGS[engine.name]}{first} {flags}"
        if (engine.name, engine.device) == ("sglang", "cpu"):
            flags += " --lora-backend torch_native"
        variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        return engine.serve(tiny(model), flags, ("adapters", second), mode=mode, **variables)

    return start


def assert_each_request_gets_its_adapter(run):
    first, second = run["adapters"]["alone"]
    assert min(errors(*pair)[0] for pair in [(first, second), (first, run), (second, run)]) > 0.2
    pairs = zip(run["adapters"]["together"], [first, second, run], strict=True)  # another batch rounds otherwise
    assert sum(assert_steps_close(together, alone, 0.1) for together, alone in pairs) >= 8


def assert_same_with_adapters(run, bf16):
    assert_same(run, bf16)
    assert run["adapters"]["alone"] == bf16["adapters"]["alone"]
    assert_each_request_gets_its_adapter(run)


def test_lora_in_exact_mode(engine, serve):
    targets = DENSE[engine.name]
    assert_same_with_adapters(serve("untied", targets, BITFOLD, BITFOLD_EXACT="1"), serve("untied", targets))


@pytest.mark.parametrize("model", ["untied", "moe"])
def test_lora_in_default_mode(engine, serve, model):
    if model == "moe":
        need_gpu(engine, "vllm")
    targets = DENSE[engine.name]
    run, bf16 = serve(model, targets, BITFOLD, mode=engine.usual_mode), serve(model, targets)
    assert_close(run, bf16)
    for ours, theirs in zip(run["adapters"]["alone"], bf16["adapters"]["alone"], strict=True):
        assert_scores_close(ours, theirs)
    assert_each_request_gets_its_adapter(run)


def test_lora_on_attention_leaves_the_experts_fused(engine, tiny, serve):
    run = serve("moe", ATTENTION, f"{BITFOLD} --lora-target-modules qkv_proj o_proj")
    assert_close(run, engine.serve(tiny("moe")))
    assert run.calls["grouped_product"]
    assert_each_request_gets_its_adapter(run)


def test_lora_on_experts(engine, serve):
    if engine.name == "sglang":
        run = serve("moe", LINEAR, BITFOLD)
        assert run.answers["status"] and "does not support adapters on packed experts" in run.log
    else:
        need_gpu(engine)  # vLLM has only Triton kernels for this
        assert_same_with_adapters(serve("moe", LINEAR, BITFOLD, BITFOLD_EXACT="1"), serve("moe", LINEAR))
