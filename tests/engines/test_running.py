"""A server over time: restarts, attempts to change its weights, sleep, and long use."""

import re
from functools import partial

import pytest

from engines.checks import BITFOLD, assert_close, assert_soaked, need_gpu

REFUSAL = "cannot replace the weights of a running server"
MIB = 1 << 20
STREAMS = "streams", 32


def assert_refused(run):
    for status, reply in run["reload"]["replies"]:
        assert status != 200 and REFUSAL in reply
    assert run["reload"]["scores"] == run["scores"]


@pytest.mark.parametrize("workers", [1, 2])
def test_reload_is_refused_and_the_server_goes_on(engine, tiny, workers):
    serve, flags = engine.serve, BITFOLD
    if workers > 1:
        serve, flags = engine.serve_on_two, f"{flags} --pipeline-parallel-size 2"
    assert_refused(serve(tiny("untied"), flags, ("reload", tiny("guessable")), VLLM_SERVER_DEV_MODE="1"))


def test_cuda_graphs_survive_sleep_and_a_refused_reload(engine, tiny):
    need_gpu(engine, "vllm")
    # vLLM checks that the GPU's free memory grows as it sleeps, so it must free more than other tests' servers take.
    flags = f"{BITFOLD} --enable-sleep-mode --kv-cache-memory-bytes {4096 * MIB}"
    tasks = ("reload", tiny("guessable")), ("sleep",)
    run = engine.serve(tiny("untied"), flags, *tasks, mode="graphs", VLLM_SERVER_DEV_MODE="1")
    assert_refused(run)
    assert "Graph capturing finished" in run.log and run.log.count("Sleep mode freed") == 2
    for woken in run["sleep"]:
        assert woken["statuses"] == [200, 200]
        assert (woken["tokens"], woken["scores"]) == (run["tokens"], run["scores"])


@pytest.fixture
def compiled(engine, tiny, packed):
    if engine.name != "vllm":
        pytest.skip("SGLang keeps no compiled model")
    return partial(engine.serve, packed(tiny("moe")), mode="compiled", through_bitfold=True)


def assert_compiled_and_close(run, bf16):
    assert_close(run, bf16)
    assert run.calls["grouped_product"]
    assert [(stream["finish"], stream["tokens"]) for stream in run["streams"]] == [("length", 8)] * 32
    if run.device == "cuda":
        assert set(re.findall(r"Capturing CUDA graphs \(.*?(PIECEWISE|FULL)\)", run.log)) == {"PIECEWISE", "FULL"}


def cache_key(run):
    return re.search(r"torch_aot_compile/(\w+)", run.log)[1]


def test_graphs_and_a_second_start_from_the_compile_cache(engine, tiny, compiled):
    """The second start has another layout, and on a GPU it measures the memory for its KV cache."""
    first, bf16, profiled = compiled("", STREAMS), engine.serve(tiny("moe")), engine.device == "cuda"
    assert_compiled_and_close(first, bf16)

    # What other tests' servers allocate meanwhile counts against this share, of which it then takes little.
    memory = "--gpu-memory-utilization 0.3 --num-gpu-blocks-override 1024" if profiled else ""
    second = compiled(f"--layout fast {memory}", STREAMS, after=first, profiled=profiled)
    assert_compiled_and_close(second, bf16)
    assert cache_key(second) == cache_key(first)
    if engine.device == "cuda":  # on a CPU, vLLM cannot load what it saved
        assert "Directly load AOT" in second.log and "saved AOT" not in second.log
        assert "Available KV cache memory" in second.log


def test_a_start_that_packs_other_layers_does_not_use_the_compile_cache(engine, tiny, compiled):
    first = compiled("", STREAMS)
    second = compiled("--skip *.o_proj", STREAMS, after=first)
    assert_compiled_and_close(second, engine.serve(tiny("moe")))
    assert cache_key(second) != cache_key(first)


def test_sglang_compiles_its_decode_step_on_request(engine, tiny):
    need_gpu(engine, "sglang")
    flags = f"{BITFOLD} --enable-torch-compile --torch-compile-max-bs 1 --disable-prefill-cuda-graph"
    run = engine.serve(tiny("untied"), flags, mode="compiled")
    assert_close(run, engine.serve(tiny("untied")))


def test_soak(engine, tiny):
    count = 10_000 if engine.device == "cuda" else 300
    run = engine.serve(tiny("moe"), BITFOLD, ("soak", count), mode=engine.usual_mode, PROBE_MEMORY="1")
    assert_soaked(run, count)
