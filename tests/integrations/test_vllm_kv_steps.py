"""How a vLLM step's sequences are shared between packed attention and FlashAttention. vLLM itself is not needed."""

from functools import partial

import pytest
import torch

from bitfold.integrations.vllm.kv_cache.steps import Layer, Step, Workspace
from bitfold.runtime.kv_pool import Scoring
from support.kv_pools import Sequences, assert_near, attention, finite

HEADS, GROUP, FEW = 2, 2, 3
UTILITIES = "vllm.v1.attention.backends.fa_utils"


def flash_in_fp64(
    scoring, queries, keys, values, out, cu_seqlens_q, seqused_k, block_table, causal, window_size, **longest
):
    """What flash_attn_varlen_func documents."""
    assert cu_seqlens_q.diff().max() <= longest["max_seqlen_q"] and seqused_k.max() <= longest["max_seqlen_k"]
    assert cu_seqlens_q[-1] == len(queries) and {cu_seqlens_q.dtype, seqused_k.dtype, block_table.dtype} == {
        torch.int32
    }
    assert window_size is None or (window_size[1] == 0 if causal else window_size[1] >= len(queries))
    scoring = scoring._replace(window=window_size[0] + 1 if window_size else 0)
    for start, stop, length, blocks in zip(cu_seqlens_q, cu_seqlens_q[1:], seqused_k, block_table, strict=False):
        both = (pages[blocks].flatten(0, 1)[:length] for pages in (keys, values))
        out[start:stop] = attention(queries[start:stop], *both, scoring, causal=causal)


def has_sinks(device):
    """FlashAttention 2, which serves GPUs other than Hopper, has none."""
    return device == "cpu" or pytest.importorskip(UTILITIES).get_flash_attn_version() != 2


def flash(device, scoring):
    if device == "cpu":
        return partial(flash_in_fp64, scoring)
    utilities = pytest.importorskip(UTILITIES)
    settings = {"softmax_scale": scoring.scale, "softcap": scoring.soft_cap, "s_aux": scoring.sinks}
    return partial(utilities.flash_attn_varlen_func, **settings, fa_version=utilities.get_flash_attn_version())


def run(sequences, scoring, longest, spans=None, slack=0):
    """Returns the output, and the sizes of the calls that unpacked."""
    size, store, sizes = sequences.queries.shape[2], sequences.store, []
    gather = store.pool.gather
    store.pool.gather = lambda slots, *both: (sizes.append(len(slots)), gather(slots, *both))
    unpacked = Workspace(longest, HEADS * size + 64, store.device).pages(HEADS, size)
    for pages in unpacked:
        pages.fill_(float("nan"))
    step = Step(sequences.batch, None, sequences.starts, sequences.lengths + slack, FEW, spans or {})
    out = sequences.new_output()
    step.attend(Layer(store.pool, scoring, unpacked, flash(store.device.type, scoring)), sequences.queries, out)
    return out, sizes


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("window", [0, 100])
def test_decoding_and_prompts_share_a_step(device, size, window):
    cases = [(300, 1), (41, 3), (5, 5), (700, 30), (129, 129), (90, 2), (640, 200), (0, 0)]
    sequences = Sequences(cases, HEADS, GROUP, size, device)
    sinks = torch.ones(4).bfloat16().to(device) if window and has_sinks(device) else None
    scoring = Scoring(0.1, window, 30.0 if window else 0.0, sinks)
    out, sizes = run(sequences, scoring, 700, slack=torch.tensor([0, 2, 0, 0, 0, 2, 0, 0]))
    assert_near(out, sequences.expected(scoring))
    assert sizes == ([768, 512] if window else [128, 768, 384, 640])


def test_decoding_alone_unpacks_nothing(device):
    sequences, scoring = Sequences([(300, 1), (41, 3)], HEADS, GROUP, 64, device), Scoring(0.1)
    out, sizes = run(sequences, scoring, 300)
    assert_near(out, sequences.expected(scoring))
    assert not sizes


@pytest.mark.parametrize("window", [0, 100])
def test_the_tokens_of_an_image_see_one_another(device, window):
    """Images lie in a cached prefix, across its end, in a draft's few queries, and wholly in the new tokens."""
    spans = {0: [(3, 40)], 1: [(30, 49)], 2: [(10, 70), (280, 330), (400, 480)], 3: [(0, 19)]}
    sequences = Sequences([(90, 1), (50, 3), (500, 200), (20, 20)], HEADS, GROUP, 64, device)
    scoring = Scoring(0.1, window)
    out, _ = run(sequences, scoring, 2000, spans)
    assert_near(out, sequences.expected(scoring, spans))
    assert (sequences.expected(scoring, spans) - sequences.expected(scoring)).abs().max() > 0.5


def test_one_sequences_nans_reach_no_other(device):
    def make(*shape):
        both = finite(*shape)
        both[:, 40:50] = both[:, 80:100] = float("nan")
        return both

    sequences, scoring = (
        Sequences([(40, 1), (10, 1), (30, 30), (20, 20), (9, 9)], HEADS, GROUP, 128, device, make=make),
        Scoring(0.1),
    )
    out, expected = run(sequences, scoring, 2000)[0], sequences.expected(scoring)
    clean = ~expected.isnan().any(dim=(1, 2))
    assert clean.sum() == 40
    assert_near(out[clean], expected[clean])
