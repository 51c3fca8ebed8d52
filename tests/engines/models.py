"""Tiny random checkpoints that the engines can serve."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, Qwen3MoeConfig

# 257 tokens, so that engines pad the vocabulary. Weights large enough that every layer sways the output.
SHARED = {
    "vocab_size": 257,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "initializer_range": 0.08,
    "bos_token_id": 256,
    "eos_token_id": 256,
}


def llama(folder, tied):
    config = LlamaConfig(**SHARED, intermediate_size=352, attention_bias=True, tie_word_embeddings=tied)
    return _save(config, folder)


def moe(folder):
    return _save(Qwen3MoeConfig(**SHARED, moe_intermediate_size=128, num_experts=4, num_experts_per_tok=2), folder)


def _save(config, folder):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.2)
    model.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=template).save_pretrained(
        folder
    )
    return str(folder)
