"""The captured `generate()`. On a CPU the same steps run, uncaptured."""

import copy
import gc
import pickle
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from tiny_decoders import KINDS, LEAN, decoder, prompts, same
from transformers import DynamicCache

import bitfold
from bitfold.decoding.pages import Pages
from bitfold.integrations.transformers.generation import accelerate_generate, checks, lean, steps

DETAILS = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def calls(monkeypatch, device):
    """Counts steps, replays and uses of the fused attention."""
    counts = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counts.update([name]) or original(*args))

    count(steps.Steps, "step")
    count(torch.cuda.CUDAGraph, "replay")
    count(Pages, "attend")
    monkeypatch.setattr(steps, "GROWTH", 19)
    monkeypatch.setattr(checks, "runs_on", lambda _: True)
    return counts


@torch.no_grad()
def assert_follows(reference, out, mask):
    """The logits are those that transformers gives for the same tokens, but for rounding."""
    ids, logits = out.sequences[:, :-1], torch.stack(out.logits, dim=1)
    mask = torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
    expected = reference(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    expected = expected[:, -logits.shape[1] :].float()
    assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.04


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("tokens", "padded"), [(13, False), (37, True)])
def test_steps_follow_transformers(device, calls, kind, tokens, padded):
    model, inputs = bitfold.compress(decoder(kind, device)), prompts(device, tokens=tokens, padded=padded)
    assert lean.fits(model) == (kind in LEAN)
    out = model.generate(**inputs, max_new_tokens=24, **DETAILS)
    assert calls["step"] == 23 and calls["replay"] == (0 if device == "cpu" else 23 if kind in LEAN else 22)
    assert bool(calls["attend"]) == (kind not in ("narrow", "gemma2"))
    assert_follows(decoder(kind, device), out, inputs["attention_mask"])
    packed = model.generate(**inputs, max_new_tokens=24, past_key_values=bitfold.PackedCache(model.config), **DETAILS)
    assert same(torch.cat(packed.logits), torch.cat(out.logits))


@pytest.mark.parametrize("kind", ["qwen2", "gemma3", "narrow"])
@pytest.mark.parametrize("make", [DynamicCache, bitfold.PackedCache])
def test_a_cache_carries_on_after_an_early_stop(device, calls, kind, make):
    model, inputs = accelerate_generate(decoder(kind, device)), prompts(device, padded=True)
    cache = make(config=model.config)
    stop = [lambda ids, scores: torch.full((2,), ids.shape[1] == 32, device=device)]  # the spare step ends a page
    ids = model.generate(**inputs, max_new_tokens=500, past_key_values=cache, stopping_criteria=stop)
    assert (ids.shape[1], cache.get_seq_length(), type(cache)) == (32, 31, make)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 19 + 13), value=1)
    mask[1, 32:35] = 0
    ids = torch.cat([ids, prompts(device)["input_ids"]], dim=1)
    out = model.generate(ids, attention_mask=mask, max_new_tokens=6, past_key_values=cache, **DETAILS)
    assert calls["step"] == 19 + 5
    assert_follows(model, out, mask)
    with torch.no_grad():
        assert model(ids[:, :1], past_key_values=cache).logits.isfinite().all()


def test_no_spare_step_runs_past_learned_positions(device, calls):
    model = accelerate_generate(decoder("gpt2", device, max_position_embeddings=16))
    stop = [lambda ids, scores: torch.full((2,), ids.shape[1] == 17, device=device)]
    assert model.generate(**prompts(device), max_new_tokens=9, stopping_criteria=stop).shape[1] == 17
    assert calls["step"] == 3


def test_steps_go_on_past_the_nominal_context(device, calls):
    model, inputs = accelerate_generate(decoder("granite", device, max_position_embeddings=16)), prompts(device)
    assert_follows(model, model.generate(**inputs, max_new_tokens=9, **DETAILS), inputs["attention_mask"])
    assert calls["step"] == 8


def test_the_loop_is_that_of_transformers(device, calls):
    """Processors that ignore the model's logits make the two loops comparable token for token."""
    model, table = decoder("llama", device), torch.randn(256, 256, device=device)
    table[:, 7] += 3
    options = {"do_sample": True, "top_k": 9, "repetition_penalty": 1.3, "min_new_tokens": 3, "eos_token_id": [7, 9]}
    options |= {"logits_processor": [lambda ids, scores: table[ids[:, -1]]], "num_return_sequences": 2}
    results = []
    for one in (model, accelerate_generate(copy.deepcopy(model))):
        seen = []
        streamer = SimpleNamespace(put=lambda ids, s=seen: s.append(ids.tolist()), end=lambda s=seen: s.append("end"))
        torch.manual_seed(0)
        out = one.generate(
            **prompts(device), max_new_tokens=90, streamer=streamer, output_scores=True, **DETAILS, **options
        )
        results.append((out.sequences.tolist(), torch.stack(out.scores).tolist(), seen, torch.rand(1, device=device)))
    assert results[0] == results[1]
    assert 3 < calls["step"] < 89 and 0 in (row[-1] for row in results[0][0])


@pytest.mark.parametrize("cause", ["exact", "hook", "hidden states", "no cache", "static", "off", "dynamic rope"])
def test_what_cannot_be_captured_runs_as_before(device, calls, cause):
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
    reference = decoder("llama", device, **rope if cause == "dynamic rope" else {})
    model = copy.deepcopy(reference)
    model = bitfold.compress(model, exact=True) if cause == "exact" else accelerate_generate(model)
    if cause == "hook":
        model.model.norm.register_forward_hook(lambda *_: None)
    options = {
        "hidden states": {"output_hidden_states": True},
        "no cache": {"use_cache": False},
        "static": {"past_key_values": None, "cache_implementation": "static", "disable_compile": True},
        "off": {"disable_compile": True},
    }.get(cause, {})
    ours, theirs = (
        one.generate(**prompts(device), max_new_tokens=4, **DETAILS, **options) for one in (model, reference)
    )
    assert not calls["step"] and same(torch.cat(ours.logits), torch.cat(theirs.logits))


@pytest.mark.parametrize("kind", ["qwen2", "gemma3"])
def test_beam_search_attends_to_packed_pages(device, calls, kind):
    model, options = decoder(kind, device), {"num_beams": 2, "max_new_tokens": 12, "output_scores": True, **DETAILS}
    expected = model.generate(**prompts(device, padded=True), **options)
    cache = bitfold.PackedCache(model.config)
    out = accelerate_generate(model).generate(**prompts(device, padded=True), past_key_values=cache, **options)
    assert calls["attend"] == 2 * 11
    torch.testing.assert_close(out.logits[1], expected.logits[1], atol=0.1, rtol=0.05)
    torch.testing.assert_close(out.sequences_scores, expected.sequences_scores, atol=0.2, rtol=0)


@pytest.mark.parametrize("exact", [False, True])
@torch.no_grad()
def test_a_hand_written_loop_fuses_unless_exact(device, calls, exact):
    model, ids = bitfold.compress(decoder("mistral", device), exact=exact), prompts(device, tokens=40)["input_ids"]
    logits = []
    for cache in (bitfold.PackedCache(model.config), DynamicCache(config=model.config)):
        logits.append([model(part, past_key_values=cache).logits for part in ids.split([38, 1, 1], dim=1)][-1])
    assert calls["attend"] == (0 if exact else 4) and same(*logits) == exact
    torch.testing.assert_close(*logits, atol=0.05, rtol=0.05)


def test_adapters_and_embedded_prompts_are_honoured(device, calls):
    peft = pytest.importorskip("peft")
    model, inputs = bitfold.compress(decoder("llama", device)), prompts(device)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).eval()
    embedded = model.get_input_embeddings()(inputs["input_ids"])
    out = adapted.generate(**inputs, inputs_embeds=embedded, max_new_tokens=5, **DETAILS)
    assert calls["step"] == 4 and not lean.fits(model)
    assert_follows(adapted, out, inputs["attention_mask"])


def test_the_model_stays_an_ordinary_one(device, calls):
    model = accelerate_generate(bitfold.compress(decoder("qwen3", device)))
    expected = model.generate(**prompts(device), max_new_tokens=5)
    assert type(model).__name__ == "Qwen3ForCausalLM"
    copies = [copy.deepcopy(model).cpu().to(device), pickle.loads(pickle.dumps(model))]
    gc.disable()
    try:
        alive = weakref.ref(model)
        del model
        assert alive() is None
    finally:
        gc.enable()
    for one in copies:
        with torch.inference_mode():
            assert torch.equal(one.generate(**prompts(device), max_new_tokens=5), expected)
    assert calls["step"] == 12


def test_threads_share_a_model(device, calls):
    model = bitfold.compress(decoder("llama", device))

    def run(tokens):
        model.generate(**prompts(device), max_new_tokens=4, do_sample=True)
        return model.generate(**prompts(device, tokens=tokens), max_new_tokens=22).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(5, 11))) == list(map(run, range(5, 11)))
    assert calls["replay"] == (calls["step"] if device == "cuda" else 0)


@pytest.mark.gpu
def test_a_failed_capture_costs_only_speed():
    class Waiting(torch.nn.Module):
        def forward(self, x):
            return x if x.sum().item() else -x

    model, inputs = accelerate_generate(decoder("llama", "cuda")), prompts("cuda")
    model.model.layers[1].mlp.act_fn = Waiting()
    for _ in range(2):
        assert_follows(
            model, model.generate(**inputs, max_new_tokens=6, do_sample=True, **DETAILS), inputs["attention_mask"]
        )
    assert model in checks.uncapturable
    model = accelerate_generate(decoder("llama", "cuda"))
    assert_follows(model, model.generate(**inputs, max_new_tokens=6, **DETAILS), inputs["attention_mask"])


@pytest.mark.gpu
def test_memory_is_flat_and_follows_the_tokens_made():
    model, held = bitfold.compress(decoder("llama", "cuda")), []
    stop = [lambda ids, scores: torch.full((2,), ids.shape[1] == 20, device="cuda")]
    gc.collect()
    for _ in range(12):
        torch.cuda.reset_peak_memory_stats()
        model.generate(**prompts("cuda"), max_new_tokens=1_000_000, stopping_criteria=stop)
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert held[2] == held[-1] and torch.cuda.max_memory_allocated() - held[-1][0] < 64 << 20


def test_real_layers_generate(device, calls, real_model):
    model, inputs = bitfold.from_pretrained(real_model, device=device), prompts(device, sequences=1)
    out = model.generate(**inputs, min_new_tokens=6, max_new_tokens=6, **DETAILS)
    assert calls["step"] == 5 and lean.fits(model)
    assert_follows(model, out, inputs["attention_mask"])
