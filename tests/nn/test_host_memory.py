"""What a load costs on a CPU: the process grows by what Bitfold reports, and no pack is made twice."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch

import bitfold
from bitfold._core import native
from support.checkpoints import cli, same_bits, write_llama

# A process of its own, since what glibc keeps depends on all that was allocated before.
PROGRAM = """
import ctypes, gc, json, re, sys
import diffusers, torch, transformers
import bitfold

def resident():
    gc.collect()
    return 1024 * int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1])

VALUES = (0.02 * torch.randn(1 << 23)).bfloat16()

def filled(kind, *args, **kwargs):
    with torch.device("meta"):
        model = kind(*args, **kwargs).bfloat16()
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.copy_(VALUES[: weight.numel()].view_as(weight))
    return model

def llama(width):
    sizes = dict(hidden_size=width, intermediate_size=2 * width, num_attention_heads=width // 64, vocab_size=2 * width)
    return filled(transformers.LlamaForCausalLM, transformers.LlamaConfig(num_hidden_layers=12, **sizes))

def flux(width):
    sizes = dict(attention_head_dim=128, num_attention_heads=width // 128, joint_attention_dim=width)
    return filled(diffusers.FluxTransformer2DModel, num_layers=1, num_single_layers=2, **sizes)

def by_hand(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(bitfold.pack(layer.weight, "compact"), requires_grad=False)
    return model

def load(folder):
    return bitfold.from_pretrained(folder, device="cpu", layout="compact")

growth = {}
for width in (128, 1024):  # the first round pays for imports
    llama(width).save_pretrained(f"llama{width}")
    flux(width).save_pretrained(f"flux{width}")
    bitfold.save_pretrained(load(f"llama{width}"), f"packed{width}")
    for name, make in {
        "transformers": lambda: load(f"llama{width}"),
        "packed folder": lambda: load(f"packed{width}"),
        "diffusers": lambda: load(f"flux{width}"),
        "compress": lambda: bitfold.compress(llama(width), layout="compact"),
        "pack": lambda: by_hand(llama(width)),
    }.items():
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        before = resident()
        model = make()
        growth[name] = (resident() - before) / bitfold.nn.summarize(model).held_bytes
        del model
print(json.dumps(growth))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_process_grows_by_the_reported_bytes(tmp_path):
    pytest.importorskip("diffusers")
    growth = json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path))
    assert growth == pytest.approx(dict.fromkeys(growth, 1), abs=0.1)


@pytest.mark.parametrize(("gpus", "layout", "merged"), [(0, "compact", False), (0, "fast", True), (1, "compact", True)])
def test_a_cpu_packs_nothing_of_a_packed_folder_again(tmp_path, monkeypatch, gpus, layout, merged):
    cli("pack", write_llama(tmp_path / "source"), tmp_path / "packed", "--json").json()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with mock.patch.object(native, "pack", wraps=native.pack) as pack:
        model = bitfold.from_pretrained(tmp_path / "packed", "cpu", layout=layout)
    attention = model.model.layers[0].self_attn
    assert pack.called == (attention.q_proj.weight._store is attention.k_proj.weight._store) == merged
    ids = torch.arange(8)[None]
    assert same_bits(model(ids).logits, bitfold.from_pretrained(tmp_path / "source", "cpu", layout=layout)(ids).logits)
