"""`from_pretrained` and `save_pretrained`."""

import copy
import gc
import json
import pickle
import weakref

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import bitfold
from bitfold import BitfoldError, PackedTensor
from bitfold._core import native
from bitfold.checkpoint import resolve
from bitfold.nn import summarize
from support import torch_families
from support.hosts import pack, reference, saved
from support.kernels import is_hopper
from support.torch_helpers import MOE, distance, logits, native_calls, never_waiting, same_bits, tiny_model, token_ids


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("source"))


def test_both_modes(source, device):
    expected = logits(reference(source, device))
    model = bitfold.from_pretrained(source, device)
    with native_calls() as calls:
        assert distance(logits(model), expected) < 0.02
    assert calls == {"product": 2 * 4 + 1, "lookup": 1}
    assert summarize(model).share_packed > 0.99 and model.name_or_path == str(source)
    assert (model.dtype, model.device.type) == (torch.bfloat16, device)
    assert same_bits(logits(bitfold.from_pretrained(source, device, exact=True)), expected)
    assert same_bits(logits(bitfold.compress(reference(source, device))), logits(model))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert same_bits(logits(other), logits(model))


@pytest.mark.slow
def test_real_model(real_model, device):
    plain, prompt = reference(real_model, device), token_ids(device, 1)
    exact = bitfold.from_pretrained(real_model, device, exact=True)
    assert same_bits(logits(exact), logits(plain))
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    assert torch.equal(exact.generate(prompt, **settings), plain.generate(prompt, **settings))
    model = bitfold.from_pretrained(real_model, device, layout="compact")
    with native_calls() as calls:
        assert model.generate(prompt, **settings).shape == (1, 9)
    assert calls["product"] and not calls["unpack"]
    assert distance(logits(model), logits(plain)) < 0.05
    assert summarize(model).held_bytes < 0.69 * summarize(model).source_bytes


@pytest.mark.parametrize("head", ["absent", "equal", "different"])
def test_tied_embeddings(tmp_path, device, head):
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (1 if head == "equal" else 2)

    folder = saved(tmp_path / "source", None if head == "absent" else add_head, tie_word_embeddings=True)
    expected = logits(reference(folder, device))
    model = bitfold.from_pretrained(folder, device, exact=True)
    bitfold.save_pretrained(model, tmp_path / "packed")
    assert ("lm_head.weight" in resolve(tmp_path / "packed").tensors) == (head == "different")
    for loaded in (model, bitfold.from_pretrained(tmp_path / "packed", device, exact=True)):
        assert same_bits(logits(loaded), expected) and isinstance(loaded.lm_head.weight, PackedTensor)
        assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (head != "different")


def test_tied_only_in_the_text_config(tmp_path):
    model = torch_families.build("llava")
    model.config.tie_word_embeddings = model.config.text_config.tie_word_embeddings = True
    type(model)(model.config).bfloat16().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = bitfold.from_pretrained(tmp_path, "cpu", exact=True)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert same_bits(logits(model), logits(AutoModelForImageTextToText.from_pretrained(tmp_path)))


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = saved(tmp_path / "source")
    expected, config = logits(reference(folder)), json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(OWN_CODE)
    with pytest.raises(BitfoldError, match="trust_remote_code"):
        bitfold.from_pretrained(folder)
    bitfold.save_pretrained(bitfold.from_pretrained(folder, "cpu", trust_remote_code=True), tmp_path / "packed")
    model = bitfold.from_pretrained(tmp_path / "packed", "cpu", exact=True, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel" and same_bits(logits(model), expected)


@pytest.mark.parametrize("settings", [{}, {"kind": "qwen3_moe", **MOE}, {"kind": "gpt2"}], ids=["llama", "moe", "gpt2"])
def test_folders_round_trip(tmp_path, device, settings):
    folder = saved(tmp_path / "source", **settings)
    model = bitfold.from_pretrained(folder, device, layout="fast")
    bitfold.save_pretrained(model, tmp_path / "saved")
    pack(folder, tmp_path / "packed", "--layout", "fast")
    tensors = load_file(folder / "model.safetensors")
    for name in ("saved", "packed"):
        stored = dict(resolve(tmp_path / name).stream(decode=True))
        assert stored.keys() == tensors.keys() and all(same_bits(stored[key], tensors[key]) for key in tensors)
        loaded = bitfold.from_pretrained(tmp_path / name, device, verify=True)
        assert same_bits(logits(loaded), logits(model)) and summarize(loaded).layouts == {"fast"}
        assert same_bits(
            logits(AutoModelForCausalLM.from_pretrained(tmp_path / name, device_map=device)), logits(model)
        )


def test_transformers_own_save_gives_bf16(source, tmp_path, device):
    bitfold.from_pretrained(source, device).save_pretrained(tmp_path)
    assert same_bits(logits(reference(tmp_path)), logits(reference(source)))


def test_other_types_are_kept(tmp_path, device, caplog):
    names = ["model.norm.weight", "model.layers.0.self_attn.k_proj.weight"]

    def widen(tensors):
        tensors.update({name: tensors[name].float() * 1.0001 for name in names})

    folder = saved(tmp_path / "source", widen)
    tensors, expected = load_file(folder / "model.safetensors"), logits(reference(folder, device))
    assert same_bits(logits(bitfold.from_pretrained(folder, device, exact=True)), expected)
    assert all(name in caplog.text for name in names)
    model = bitfold.from_pretrained(folder, device)
    assert distance(logits(model), expected) < 0.02
    assert model.generate(token_ids(device), max_new_tokens=3, min_new_tokens=3).shape == (2, 9)
    bitfold.save_pretrained(model, tmp_path / "packed")
    for name in names:
        assert same_bits(model.get_parameter(name), tensors[name])
        assert same_bits(resolve(tmp_path / "packed").read(name), tensors[name])
    assert list(summarize(model).skipped["float32, not bf16"]) == names[::-1]
    assert bitfold.from_pretrained(folder, device, dtype=torch.bfloat16).model.norm.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: t.pop("model.layers.1.self_attn.k_proj.weight"),
            "lacks the tensor 'model.layers.1.self_attn.k_proj.weight'",
        ),
        (lambda t: t.update({"lm_head.weight": t["lm_head.weight"][1:]}), r"lm_head.weight .* shape \(255, 128\)"),
        (lambda t: t.update({name: value.half() for name, value in t.items()}), "no bf16 weights"),
    ],
)
def test_bad_checkpoints(tmp_path, change, message):
    with pytest.raises(BitfoldError, match=message):
        bitfold.from_pretrained(saved(tmp_path, change))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "gpu"}, "no device 'gpu'"),
        ({"device": "cuda:99"}, "cannot use cuda:99"),
        ({"layout": "zip"}, "no layout"),
        ({"dtype": torch.float16}, "is bf16"),
        ({"device": "cpu", "device_map": "auto"}, "not both"),
        ({"max_memory": {"cpu": 1000}}, "offloads only to the CPU"),
    ],
)
def test_bad_arguments(source, arguments, message):
    with pytest.raises(BitfoldError, match=message):
        bitfold.from_pretrained(source, **arguments)


def test_missing_model(tmp_path):
    with pytest.raises(BitfoldError, match="does not exist"):
        bitfold.from_pretrained(tmp_path / "nothing")


def test_flipped_bit_is_named(source, tmp_path):
    pack(source, tmp_path / "packed")
    file = tmp_path / "packed" / "model.safetensors"
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 4
    file.write_bytes(data)
    with pytest.raises(BitfoldError, match=r"Tensor model\.\S+ .* is damaged"):
        bitfold.from_pretrained(tmp_path / "packed")


def test_too_little_memory(source, monkeypatch):
    def exhausted(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(native, "pack", exhausted)
    with pytest.raises(BitfoldError, match="too little memory"):
        bitfold.from_pretrained(source, "cpu")
    monkeypatch.setattr(native, "free_bytes", lambda device: 1000)
    with pytest.raises(BitfoldError, match="too little memory .* needs at least"):
        bitfold.from_pretrained(source, "cpu")


def test_config_with_a_bom_and_overrides(tmp_path):
    config = saved(tmp_path) / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 8]}))
    model = bitfold.from_pretrained(tmp_path, attn_implementation="eager", rms_norm_eps=0.5)
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.5)
    assert model.generation_config.eos_token_id == [7, 8]


def test_device_map_is_planned_from_packed_sizes(source):
    room = int(0.9 * (source / "model.safetensors").stat().st_size)
    model = bitfold.from_pretrained(source, device_map="auto", max_memory={"cpu": room})
    assert summarize(model).held_bytes < room


def test_offloaded_model_runs_and_saves(tmp_path, device):
    from accelerate import cpu_offload

    folder = saved(tmp_path / "source", tie_word_embeddings=True)
    model = cpu_offload(bitfold.from_pretrained(folder, "cpu", exact=True), torch.device(device))
    assert same_bits(logits(model), logits(reference(folder, device)))
    bitfold.save_pretrained(model, tmp_path / "packed")
    assert same_bits(logits(bitfold.from_pretrained(tmp_path / "packed", device, exact=True)), logits(model))


@pytest.mark.gpu
@pytest.mark.parametrize("tied", [False, True])
def test_model_larger_than_the_gpu(tmp_path, tied):
    folder = saved(tmp_path, num_hidden_layers=6, tie_word_embeddings=tied)
    expected, room = logits(reference(folder, "cuda")), {0: 900_000, "cpu": "1GB"}
    model = bitfold.from_pretrained(folder, exact=True, device_map="auto", max_memory=room)
    assert set(model.hf_device_map.values()) == {0, "cpu"} and summarize(model).share_packed > 0.99
    assert same_bits(logits(model), expected)
    model = bitfold.from_pretrained(folder, device_map="auto", max_memory=room)
    assert distance(logits(model), expected) < 0.03
    assert model.generate(token_ids("cuda"), max_new_tokens=3, min_new_tokens=3).shape == (2, 9)


@pytest.mark.gpu
def test_loads_under_a_cap_below_the_bf16_size(tmp_path):
    with torch.device("cuda"):
        saved(tmp_path, device="cuda", hidden_size=2048, intermediate_size=4096, num_hidden_layers=8)
    size, largest = (tmp_path / "model.safetensors").stat().st_size, 2048 * 4096 * 2
    gc.collect(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    reserved = torch.cuda.memory_reserved()
    try:
        torch.cuda.set_per_process_memory_fraction((reserved + 0.4 * size) / total)
        with pytest.raises(BitfoldError, match="too little memory"):
            bitfold.from_pretrained(tmp_path)
        torch.cuda.set_per_process_memory_fraction((reserved + 0.9 * size) / total)
        model = bitfold.from_pretrained(tmp_path, layout="compact")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_allocated() - before < 0.72 * size
    assert torch.cuda.max_memory_allocated() <= torch.cuda.memory_allocated() + 1.25 * largest
    assert logits(model).isfinite().all()


def test_deleting_a_model_frees_it(source):
    gc.disable()
    try:
        model = bitfold.from_pretrained(source)
        logits(model)
        blobs = [weakref.ref(p.blob) for p in model.parameters() if isinstance(p, PackedTensor)]
        del model
        assert blobs and not any(blob() is not None for blob in blobs)
    finally:
        gc.enable()


EXPERTS = {
    "qwen3_moe": MOE,
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32},
}


@pytest.mark.parametrize("kind", EXPERTS)
def test_experts(kind, device):
    plain = tiny_model(kind, device, num_hidden_layers=1, **EXPERTS[kind]).model.layers[0].mlp.experts
    for weight in plain.parameters():
        torch.nn.init.normal_(weight, std=0.05)
    packed = pickle.loads(pickle.dumps(bitfold.compress(copy.deepcopy(plain))))
    x = torch.randn(5, 128, device=device).bfloat16().requires_grad_()
    weights, ids = torch.rand(5, 4, device=device).bfloat16().topk(2)
    with native_calls() as calls, never_waiting(device):
        y = packed(x, ids, weights)
    assert calls == {"grouped_product": 2} and distance(y, plain(x, ids, weights)) < 0.01
    with torch.no_grad(), native_calls() as calls:
        assert distance(packed(x, ids, weights), y) < 0.01
    on_hopper = device == "cuda" and is_hopper()
    assert calls == ({"mix_experts": 1} if on_hopper and kind != "gpt_oss" else {"grouped_product": 2})
    plain.config._experts_implementation = "eager"
    gradients = [torch.autograd.grad(out.square().sum(), x)[0] for out in (y, plain(x, ids, weights))]
    assert distance(*gradients) < 0.02
