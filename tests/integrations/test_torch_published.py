"""Trained checkpoints as they were published: some in fp32, with old names and tensors that no class reads."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import bitfold
from bitfold.nn import summarize
from support.torch_helpers import distance, same_bits

pytestmark = [pytest.mark.slow, pytest.mark.hub]


def inputs(config):
    random = torch.Generator().manual_seed(0)
    ids = torch.randint(5, 1000, (1, 12), generator=random)
    if config.model_type == "whisper":
        return {"input_features": torch.randn(1, 80, 3000, generator=random).bfloat16(), "decoder_input_ids": ids}
    return {"input_ids": ids} | ({"decoder_input_ids": ids} if config.is_encoder_decoder else {})


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small", "openai/whisper-tiny"]
)
@torch.no_grad()
def test_a_published_model_is_packed_and_answers_the_same(name, tmp_path):
    exact = bitfold.from_pretrained(name, "cpu", layout="compact", exact=True, dtype=torch.bfloat16)
    given = inputs(exact.config)
    expected = type(exact).from_pretrained(name, dtype=torch.bfloat16)(**given)[0]
    assert same_bits(exact(**given)[0], expected)
    summary = summarize(exact)
    assert summary.share_packed > 0.99 and summary.held_bytes < 0.68 * summary.source_bytes
    bitfold.save_pretrained(exact, tmp_path / "packed")
    assert distance(bitfold.from_pretrained(tmp_path / "packed", "cpu", verify=True)(**given)[0], expected) < 0.05


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
@torch.no_grad()
def test_a_chat_model_is_packed_by_transformers_and_answers(name):
    ids = AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt").input_ids
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    model = AutoModelForCausalLM.from_pretrained(name, quantization_config=bitfold.BitfoldConfig(layout="compact"))
    summary, state = summarize(model), plain.state_dict()
    assert summary.share_packed > 0.99 and summary.held_bytes < 0.69 * summary.source_bytes
    assert all(same_bits(value, state[key]) for key, value in model.state_dict().items())
    found, expected = (each(ids).logits[0, -1] for each in (model, plain))
    assert found.argmax() == expected.argmax() and distance(found, expected) < 0.1
