"""Writes tiny random models, and LoRAs for them, under the folder given. Runs in ComfyUI's checkout."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

sys.path.insert(0, ".")
from comfy.cli_args import args

args.cpu = True

import comfy.ops  # noqa: E402
import comfy.utils  # noqa: E402
from comfy.ldm.flux.model import Flux  # noqa: E402
from comfy.ldm.modules.diffusionmodules.mmdit import MMDiT  # noqa: E402
from comfy.ldm.wan.model import WanModel  # noqa: E402
from comfy.sd1_clip import SDClipModel  # noqa: E402
from comfy.taesd.taesd import TAESD  # noqa: E402

OPERATIONS = comfy.ops.disable_weight_init
FLUX = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 32, "context_in_dim": 64, "hidden_size": 256}
FLUX |= {"mlp_ratio": 4.0, "num_heads": 2, "depth": 1, "depth_single_blocks": 1, "axes_dim": [16, 56, 56]}
FLUX |= {"theta": 10000, "patch_size": 2, "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []}


def random_state(module):
    return {
        name: (0.03 * torch.randn(value.shape) + ("norm" in name and "bias" not in name)).bfloat16()
        for name, value in module.state_dict().items()
    }


def lora(state, prefix):
    tensors = {}
    for name, weight in state.items():
        if weight.dim() == 2 and name.endswith(".weight") and "embedding." not in name:
            tensors[f"{prefix}{name[:-7]}.lora_up.weight"] = 0.05 * torch.randn(weight.shape[0], 4)
            tensors[f"{prefix}{name[:-7]}.lora_down.weight"] = 0.05 * torch.randn(4, weight.shape[1])
    return tensors


def in_diffusers_naming(state):
    """Its loader joins these by writing into slices, and swaps the halves of one weight in place."""
    tensors = {}
    for name, place in comfy.utils.flux_to_diffusers(FLUX).items():
        ours, part = (place, None) if isinstance(place, str) else place[:2]
        if ours in state:
            tensors[name] = (state[ours].narrow(*part) if part else state[ours]).clone()
    return tensors


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


torch.manual_seed(0)
flux, other = (random_state(Flux(operations=OPERATIONS, **FLUX)) for _ in range(2))
wan, other_wan = (
    random_state(WanModel(dim=256, ffn_dim=512, num_heads=2, num_layers=1, operations=OPERATIONS)) for _ in range(2)
)
clip = random_state(SDClipModel().transformer)
context = {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 192}}
sizes = {"in_channels": 16, "depth": 3, "adm_in_channels": 2048, "num_patches": 256, "pos_embed_max_size": 16}
sd3 = random_state(MMDiT(context_embedder_config=context, operations=OPERATIONS, **sizes))
vae = random_state(TAESD(latent_channels=16))
qkv = "double_blocks.0.img_attn.qkv"
scaled = {f"{qkv}.weight": flux[f"{qkv}.weight"].to(torch.float8_e4m3fn), f"{qkv}.scale_weight": torch.tensor(2.0)}
in_fp16 = {name: value.half() for name, value in flux.items()}
trained_in_fp16 = {name: value * 1.001 for name, value in in_fp16.items()}
files = {
    "diffusion_models/flux": flux,
    "diffusion_models/flux-other": other,
    "diffusion_models/flux-diffusers": in_diffusers_naming(flux),
    "diffusion_models/flux-fp16": in_fp16,
    "diffusion_models/flux-mixed": in_fp16 | {f"{qkv}.weight": trained_in_fp16[f"{qkv}.weight"]},
    "diffusion_models/flux-trained": trained_in_fp16,
    "diffusion_models/flux-scaled": flux | scaled | {"scaled_fp8": torch.zeros(1, dtype=torch.float8_e4m3fn)},
    "diffusion_models/wan": wan,
    "diffusion_models/wan-other": other_wan,
    "diffusion_models/unknown": {"weight": torch.randn(256, 256).bfloat16()},
    "text_encoders/clip": clip,
    "text_encoders/clip-fp16": {name: value.half() for name, value in clip.items()},
    "checkpoints/whole": prefixed("model.diffusion_model.", sd3)
    | prefixed("text_encoders.clip_l.transformer.", clip)
    | prefixed("first_stage_model.", vae),
    "loras/flux": lora(flux, "diffusion_model."),
    "loras/wan": lora(wan, "diffusion_model."),
    "loras/clip": lora({k: v for k, v in clip.items() if ".layers.0." in k}, "text_encoders.clip_l.transformer."),
}
for name, tensors in files.items():
    path = Path(sys.argv[1], f"{name}.safetensors")
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)
