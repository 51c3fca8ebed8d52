"""Quantizes a checkpoint of shaped.py's to fp8 in blocks of 128 x 128, as Qwen's releases are.

python benchmarks/serving/to_fp8.py SOURCE OUT

In a mixture only the experts are quantized, and in a dense model every layer. The embedding and head stay in bf16.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

BLOCK = 128


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = weight.float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape), scales[:, 0, :, 0].contiguous()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    config = json.loads((arguments.source / "config.json").read_text())
    chosen = ".experts." if config.get("num_experts") else "_proj."
    device, index, kept = "cuda" if torch.cuda.is_available() else "cpu", {}, []
    arguments.out.mkdir(parents=True)
    for file in sorted(arguments.source.glob("*.safetensors")):
        tensors = load_file(file, device)
        for name, weight in list(tensors.items()):
            if chosen in name:
                tensors[name], tensors[f"{name}_scale_inv"] = quantize(weight)
            elif weight.dim() == 2:
                kept.append(name.removesuffix(".weight"))
        save_file(tensors, arguments.out / file.name, {"format": "pt"})
        index |= dict.fromkeys(tensors, file.name)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    config["quantization_config"] = settings | {"modules_to_not_convert": kept}
    (arguments.out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    (arguments.out / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    main()
