"""transformers' modules: those whose projections can share a GEMM, and GPT-2's transposed linear layer."""

from torch import nn

from bitfold.nn import extensions

_ATTENTIONS = """
Apertus Arcee CLIP Cohere Cohere2 Ernie4_5 Ernie4_5_Moe Exaone4 Gemma Gemma2 Gemma3 Glm Glm4 Glm4Moe GptOss GPTJ Granite
GraniteMoe GraniteMoeHybrid Helium HunYuanDenseV1 Jamba Lfm2 Llama Llama4Text Ministral Ministral3 Mistral Mixtral
Nemotron Olmo Olmo2 Olmo3 Olmoe OPT Phi Phimoe Qwen2 Qwen2Moe Qwen2VL Qwen2_5_VL Qwen3 Qwen3Moe Qwen3Next Qwen3VLText
Qwen3VLMoeText Qwen3_5 Qwen3_5Moe SeedOss Siglip SmolLM3 StableLm Starcoder2
"""
_MLPS = """
Cohere Cohere2 DeepseekV2 DeepseekV3 Ernie4_5 Ernie4_5_Moe Exaone4 Gemma Gemma2 Gemma3 Gemma3nText Gemma4Text Glm4Moe
Granite Helium HunYuanDenseV1 Jamba Llama Llama4Text Ministral Ministral3 Mistral Olmo Olmo2 Olmo3 Olmoe Qwen2 Qwen2Moe
Qwen2_5_VL Qwen3 Qwen3Moe Qwen3Next Qwen3VLText Qwen3VLMoeText Qwen3_5 Qwen3_5Moe SeedOss SmolLM3 StableLm
"""

# transformers' classes that give their first argument, untouched, to each of these layers exactly once.
PARENTS: dict[str, tuple[str, ...]] = {
    **{f"{family}Attention": ("q_proj", "k_proj", "v_proj") for family in _ATTENTIONS.split()},
    **{f"{family}MLP": ("gate_proj", "up_proj") for family in _MLPS.split()},
    **{f"{family}SelfAttention": ("query", "key", "value") for family in ("Bert", "Roberta", "XLMRoberta")},
    **{f"{family}DenseGatedActDense": ("wi_0", "wi_1") for family in ("T5", "UMT5")},
    "Lfm2MLP": ("w1", "w3"),
}


def _is_transposed(module: nn.Module, name: str) -> bool:
    return type(module).__name__ == "Conv1D" and getattr(module, name).dim() == 2


for _name, _siblings in PARENTS.items():
    extensions.parents[_name] = extensions.Parent(
        "transformers.models.", _siblings, input_name="hidden_states", later=("o_proj", "down_proj")
    )
extensions.transposed_weight_checks.append(_is_transposed)
extensions.trusted_packages.update(("transformers", "kernels"))  # transformers wraps some functions in `kernels`
extensions.parameter_marks["_is_hf_initialized"] = True  # or `from_pretrained` would initialise the weight again
extensions.class_attributes.append("config_class")  # transformers works it out anew for each subclass
