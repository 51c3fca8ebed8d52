"""Writes the files that pin what a release stored, into a folder named for its commit.

    PYTHONPATH=RELEASE/src python tests/released/make.py COMMIT [PART...]

Only the release itself may write them, so a file that is committed is never written again.
"""

import hashlib
import inspect
import json
import re
import subprocess
import sys
import tempfile
from contextlib import chdir
from functools import reduce
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import transformers
import typer
from safetensors.torch import load_file, save_file
from torch import nn

import bitfold

HERE = Path(__file__).absolute().parent
SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
PROMPT = torch.tensor([[5, 9, 2, 7]])

# The names in the user docs of the last release.
DOCUMENTED = {
    "bitfold": "BitfoldConfig BitfoldError PackedCache PackedTensor.from_blob PackedTensor.lookup PackedTensor.unpack "
    "PackedTensor.unpack_rows compress doctor evaluate fit from_pretrained inspect linear pack save_pretrained",
    "bitfold.checkpoint": "resolve save_file",
    "bitfold.nn": "summarize",
    "bitfold.reports.html": "write",
    "bitfold.tensor": "grouped_linear",
}


def find(module, name):
    return reduce(getattr, name.split("."), import_module(module))


def parameters(function):
    """Name, kind and default of each, in order."""
    if isinstance(function, type) and issubclass(function, Exception):
        return []
    listed = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else re.sub(r" at 0x\w+", "", repr(p.default))]
        for p in listed
    ]


def flags():
    """Each command's arguments and flags."""
    from bitfold.cli.app import build

    def walk(command, path):
        yield path, [flag for p in command.params for flag in p.opts + p.secondary_opts]
        for name, child in getattr(command, "commands", {}).items():
            yield from walk(child, f"{path} {name}")

    return dict(walk(typer.main.get_command(build()), "bitfold"))


def digests(tensors):
    plain = {name: tensor.unpack() if hasattr(tensor, "unpack") else tensor for name, tensor in tensors.items()}
    return {
        name: hashlib.sha256(tensor.detach().contiguous().view(torch.uint8).numpy()).hexdigest()
        for name, tensor in plain.items()
    }


def file_digests(folder):
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(folder.iterdir())}


def command(*words):
    subprocess.run([sys.executable, "-m", "bitfold", *words], check=True)


def write_folders(out):
    """`bitfold pack` and `bitfold.save_pretrained`."""
    config = transformers.LlamaConfig(**SIZES, intermediate_size=128, vocab_size=128, tie_word_embeddings=True)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    model.save_pretrained("source")
    command("pack", "source", out / "packed")
    bitfold.save_pretrained(bitfold.from_pretrained("source", device="cpu", layout="fast"), out / "saved")
    return {"source": file_digests(Path("source")), "model": digests(model.state_dict())}


def write_hosted(out):
    """A folder that transformers' own `save_pretrained` wrote."""
    config = transformers.LlamaConfig(**SIZES, intermediate_size=128, vocab_size=128, tie_word_embeddings=True)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    model.save_pretrained("source")
    packed = type(model).from_pretrained("source", quantization_config=bitfold.BitfoldConfig(layout="compact"))
    packed.save_pretrained(out / "hosted")
    return {"model": digests(model.state_dict())}


def write_file(out):
    tensors = {"weight": (torch.randn(48, 160) / 16).bfloat16(), "bias": torch.randn(48), "steps": torch.tensor([7])}
    save_file(tensors, "source.safetensors", {"title": "größe"})
    command("pack", "source.safetensors", out / "file.safetensors")
    source = hashlib.sha256(Path("source.safetensors").read_bytes()).hexdigest()
    return {"file": {"source": source, "tensors": digests(tensors)}}


def write_module(out):
    """Pickles that hold no host's class: a tie, experts, and an fp32 norm."""
    from bitfold.nn import mixed

    root = nn.Module()
    root.attention = nn.ModuleDict({f"{role}_proj": nn.Linear(128, 32) for role in "qkv"})
    root.embedding, root.head = nn.Embedding(64, 128), nn.Linear(128, 64, bias=False)
    root.head.weight = root.embedding.weight
    root.experts = nn.Module()
    root.experts.has_gate, root.experts.has_bias, root.experts.is_transposed = False, False, False
    root.experts.act_fn = nn.ReLU()
    root.experts.up_proj = nn.Parameter(torch.randn(2, 32, 128) / 16)
    root.experts.down_proj = nn.Parameter(torch.randn(2, 128, 32) / 16)
    root.bfloat16().norm = nn.LayerNorm(128)
    facts = {"module": digests(root.state_dict())}
    bitfold.compress(root, layout="compact")
    mixed.cast_when_used(root, "norm.weight", torch.bfloat16)
    mixed.cast_when_used(root, "norm.bias", torch.bfloat16)
    torch.save(root.state_dict(), out / "state_dict.pt")
    torch.save(root, out / "module.pt")
    return facts


def write_model(out):
    """A pickled transformers model, with merged siblings, experts, an fp32 norm and the captured `generate`."""
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "initializer_range": 0.1}
    config = transformers.Qwen3MoeConfig(**SIZES, **experts, head_dim=64, vocab_size=128, tie_word_embeddings=True)
    model = transformers.Qwen3MoeForCausalLM(config).bfloat16().eval()
    model.save_pretrained("source")
    with torch.no_grad():
        save_file({"logits": model(PROMPT).logits}, out / "logits.safetensors")
    tensors = {name: value.clone() for name, value in load_file("source/model.safetensors").items()}
    tensors["model.norm.weight"] = tensors["model.norm.weight"].float()
    save_file(tensors, "source/model.safetensors", {"format": "pt"})
    if hasattr(bitfold, "BitfoldConfig"):
        packed = type(model).from_pretrained("source", quantization_config=bitfold.BitfoldConfig())
    else:
        packed = bitfold.from_pretrained("source", device="cpu")
    torch.save(packed, out / "model.pt")
    wanted = model.state_dict() | {"model.norm.weight": tensors["model.norm.weight"]}
    return {"pickled model": {"transformers": transformers.__version__, "tensors": digests(wanted)}}


WINDOW, TOKENS = 36, 53
HEAD_SIZES = (64, 64, 128, 32)  # of a full layer, a sliding one, another full one, and one that stays unpacked
# How many of a sheet's values lie far from the rest: none, patches in its header, patches in the spill, too many.
OUTLIERS = (0, 1, 3, 4, 9, 64, 2, 65, 400, 0, 17)


def states(layer):
    """A layer's keys and values, [2 sequences, heads, TOKENS, head size]. They come from a hash, so are not stored."""
    size, heads, pages = HEAD_SIZES[layer], 2 if layer == 0 else 1, -(-TOKENS // 16)
    sheets = 2 * 2 * heads * pages
    noise = np.frombuffer(hashlib.shake_128(bytes([layer])).digest(2 * sheets * 16 * size), "<u2").reshape(sheets, -1)
    bits = noise & 0x87FF | 56 << 8  # the top seven bits of the exponent take eight values
    for sheet in range(sheets):
        places = (np.arange(OUTLIERS[(sheet + layer) % len(OUTLIERS)]) * 37 + sheet) % (16 * size)
        bits[sheet, places] ^= (noise[sheet, places] % 15 + 1) << 11
    both = torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16).view(2, 2, heads, 16 * pages, size)
    return both[0, :, :, :TOKENS], both[1, :, :, :TOKENS]


def write_caches(out):
    """`cache.pt` was filled by a prompt and three steps. In `beams.pt`, sequences 1, 0 and 1 of it share pages."""
    kinds = ["full_attention", "sliding_attention", "full_attention", "full_attention"]
    config = transformers.Qwen2Config(
        num_hidden_layers=4, layer_types=kinds, use_sliding_window=True, sliding_window=WINDOW
    )
    cache = bitfold.PackedCache(config)
    torch.save(cache, out / "empty_cache.pt")
    for layer in range(4):
        for keys, values in zip(*(each.split([TOKENS - 3, 1, 1, 1], 2) for each in states(layer)), strict=True):
            cache.update(keys, values, layer)
    for layer in cache.layers[:3]:
        pages = layer.pages
        counts = pages.pool[:, 2 * pages.heads * 24 * pages.head_size + 1 :: 8][:, : 2 * pages.heads]
        kinds = set(np.digitize(counts.flatten(), [1, 4, 255]).tolist())
        assert kinds >= {1, 2, 3}, "every layer must have inline patches, spilled ones and dense corrections"
    torch.save(cache, out / "cache.pt")
    cache.reorder_cache(torch.tensor([1, 0, 1]))
    torch.save(cache, out / "beams.pt")
    return {}


def write_interface(out):
    functions = {f"{m}:{n}": parameters(find(m, n)) for m, names in DOCUMENTED.items() for n in names.split()}
    return {"functions": functions, "commands": flags()}


def main(commit, *parts):
    out = HERE / commit
    out.mkdir(exist_ok=True)
    facts = json.loads((out / "facts.json").read_text()) if (out / "facts.json").exists() else {}
    for part in parts or [name.removeprefix("write_") for name in globals() if name.startswith("write_")]:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as work, chdir(work):  # a model remembers the path that it was given
            facts |= globals()[f"write_{part}"](out)
    groups = (
        f' "{kind}": {{\n' + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in found.items()) + "\n }"
        for kind, found in facts.items()
    )
    (out / "facts.json").write_text("{\n" + ",\n".join(groups) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
