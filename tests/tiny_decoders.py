"""Small random language models, for the tests of generation and of the KV cache."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.06,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
MIXED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", {"use_sliding_window": True, **MIXED}),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "gemma3": ("gemma3_text", {"head_dim": 256, **MIXED}),
    "gemma2": ("gemma2", {"attn_implementation": "eager", **MIXED}),
    "granite": ("granite", {"attention_multiplier": 0.1, "hidden_size": 256}),
    "gpt2": ("gpt2", {"hidden_size": 256}),
    "narrow": ("mistral", {"head_dim": 32, "sliding_window": 20}),
    "experts": ("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
}
LEAN = ["llama", "mistral", "qwen2", "qwen3", "smollm3"]


def decoder(kind, device="cpu", **changes):
    family, options = KINDS[kind]
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | options | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms and biases start as constants, which would hide a mix-up
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.to(device)


def prompts(device="cpu", sequences=2, tokens=13, padded=False):
    ids = torch.randint(1, 256, (sequences, tokens), generator=torch.Generator().manual_seed(1))
    if padded:
        ids[0, : tokens // 2] = 0
    return {"input_ids": ids.to(device), "attention_mask": (ids != 0).long().to(device)}


def bits(tensor):
    return tensor.contiguous().view(torch.int16 if tensor.element_size() == 2 else torch.int32).cpu()


def same(first, second):
    return first.shape == second.shape and torch.equal(bits(first), bits(second))
