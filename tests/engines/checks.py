"""How a server with Bitfold is compared with the same engine on bf16."""

import re

import pytest

BITFOLD = "--quantization bitfold"
MIB = 1 << 20


def assert_same(run, bf16):
    assert len(bf16["tokens"]) > 4
    assert run["tokens"] == bf16["tokens"]
    assert run["scores"] == bf16["scores"]
    assert run.calls["unpack"] and not run.calls["product"] and not run.calls["grouped_product"]


def assert_close(run, bf16):
    assert_scores_close(run, bf16)
    assert_steps_close(run, bf16, 0.4)
    assert run.calls["product"] and run.calls["lookup"]
    assert run.device == "cuda" or not run.calls["unpack"]  # a GPU unpacks slices for a long prompt


def assert_steps_close(ours, theirs, tolerance):
    """Two greedy answers may part, but only at a near tie. Returns for how many tokens they agreed."""
    agreed = 0
    for (token, logprob), (expected, expected_logprob) in zip(ours["tokens"], theirs["tokens"], strict=False):
        assert logprob == pytest.approx(expected_logprob, abs=tolerance)
        if token != expected:
            break
        agreed += 1
    return agreed


def errors(ours, theirs):
    """On a fixed text, since two greedy answers may part at a near tie."""
    found = [abs(a - b) for a, b in zip(ours["scores"], theirs["scores"], strict=True)]
    assert len(found) > 20
    # In a random mixture of experts, rounding sends about one token in a hundred to another expert.
    return sum(found) / len(found), sorted(found)[-1 - len(found) // 50]


def assert_scores_close(ours, theirs):
    """A logit near 16 has bf16 steps of 0.125."""
    mean, largest = errors(ours, theirs)
    print(f"log-probabilities: mean error {mean:.4f}, largest {largest:.4f}")
    assert mean < 0.08
    assert largest < 0.4


def assert_soaked(run, count):
    assert run["soak"]["outcomes"] == {"complete": 0.9 * count, "cancelled": 0.1 * count}
    assert_scores_close(run["soak"], run)

    rounds = run["soak"]["memory"]
    print(*rounds, sep="\n")
    growth = {kind: rounds[-1][kind] - rounds[2][kind] for kind in rounds[0]}  # the first rounds fill the caches
    assert growth["allocated"] < MIB and growth["reserved"] <= 24 * MIB and growth["host"] < 64 * MIB
    assert run.device == "cpu" or rounds[-1]["allocated"] > 0


def assert_small_kernels_are_ours(run):
    import torch

    wanted = run.device == "cuda" and torch.cuda.get_device_capability() >= (9, 0)
    assert bool(run.calls["sum_norm"]) == bool(run.calls["silu_gate"] + run.calls["gated_product"]) == wanted


def held(run):
    return sum(worker["bytes"] for worker in run.workers)


def logged_bytes(run, verb):
    return int(re.search(rf"Bitfold {verb} ([\d,]+) bytes", run.log)[1].replace(",", ""))


def need_gpu(engine, name=None):
    if engine.device != "cuda" or name not in (None, engine.name):
        pytest.skip(f"needs {name or 'an engine'} on a GPU")
