"""What people do around training: adapters' folders, Trainer's checkpoints, and other libraries' savers."""

import runpy
import sys

import pytest
import safetensors.torch
import torch
import transformers
from accelerate import Accelerator
from huggingface_hub import save_torch_model
from transformers import AutoModelForCausalLM

import bitfold
from bitfold import BitfoldConfig, BitfoldError
from bitfold.checkpoint import resolve
from bitfold.nn import summarize
from released.make import digests
from support.c_header import ROOT
from support.checkpoints import cli, flip_bit
from support.hosts import pack, plain_and_packed, reference, saved
from support.torch_helpers import distance, logits, same_bits, tiny_model, token_ids

peft = pytest.importorskip("peft")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return plain_and_packed(tmp_path_factory.mktemp("folders"))


def opened(folder):
    """Each weight file's tensors, once it is sure that no file needs Bitfold."""
    files = {path.name: safetensors.torch.load_file(path) for path in folder.glob("*.safetensors")}
    for path in folder.glob("*.bin"):
        assert b"bitfold" not in path.read_bytes()
        files[path.name] = torch.load(path, map_location="cpu")
    assert files
    return {name: digests(tensors) for name, tensors in files.items()}


def adapter(grow=False, safe=True, **settings):
    def save(model, folder):
        torch.manual_seed(0)
        if grow:
            model.resize_token_embeddings(260, mean_resizing=False)
        config = peft.LoraConfig(r=4, **{"target_modules": ["q_proj"]} | settings)
        model = peft.get_peft_model(model, config)
        model.save_pretrained(folder, safe_serialization=safe, save_embedding_layers=grow or "auto")

    return save


def save_state(model, folder):
    accelerator = Accelerator()
    accelerator.prepare_model(model, device_placement=False)
    accelerator.save_state(folder)
    accelerator.load_state(folder)


SAVERS = {
    **{
        f"{name}, {'safetensors' if safe else 'bin'}": adapter(safe=safe, **settings)
        for safe in (True, False)
        for name, settings in {
            "whole layers": {"modules_to_save": ["lm_head", "k_proj"]},
            "LoRA on the embedding": {"target_modules": ["embed_tokens", "lm_head"]},
            "added tokens": {"grow": True},
        }.items()
    },
    "submodel": lambda model, folder: model.model.save_pretrained(folder),
    "save_model": lambda model, folder: safetensors.torch.save_model(model, folder / "m.safetensors"),
    "save_file": lambda model, folder: safetensors.torch.save_file(model.model.state_dict(), folder / "m.safetensors"),
    "huggingface_hub": save_torch_model,
    "huggingface_hub, bin": lambda model, folder: save_torch_model(model, folder, safe_serialization=False),
    "huggingface_hub, shards": lambda model, folder: save_torch_model(model, folder, max_shard_size="100KB"),
    "a copied layer, bin": lambda model, folder: peft.get_peft_model(
        model, peft.LNTuningConfig(target_modules=["o_proj"])
    ).save_pretrained(folder, safe_serialization=False),
    "accelerate's state": save_state,
    "accelerate": lambda model, folder: Accelerator().save_model(model, folder),
    "accelerate, bin": lambda model, folder: Accelerator().save_model(model, folder, safe_serialization=False),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("saver", SAVERS)
def test_any_saver_writes_what_it_would_from_bf16(saver, tied, device, tmp_path):
    for name in ("plain", "packed"):
        model = tiny_model(device=device, tie_word_embeddings=tied, num_hidden_layers=1)
        (tmp_path / name).mkdir()
        SAVERS[saver](bitfold.compress(model) if name == "packed" else model, tmp_path / name)
    assert opened(tmp_path / "packed") == opened(tmp_path / "plain") and summarize(model).share_packed > 0.8


def test_the_memory_footprint_counts_the_bytes_held():
    model = tiny_model(tie_word_embeddings=True)
    plain = model.get_memory_footprint(False)
    assert bitfold.compress(model).get_memory_footprint(False) == summarize(model).held_bytes < 0.9 * plain
    assert model.model.get_memory_footprint(False) == summarize(model.model).held_bytes


@pytest.mark.parametrize("tied", [False, True])
def test_adding_tokens_keeps_the_head_packed(tied, device):
    plain, packed = (tiny_model(device=device, tie_word_embeddings=tied) for _ in range(2))
    for model in (plain, bitfold.compress(packed, layout="compact", exact=True)):
        torch.manual_seed(0)
        model.resize_token_embeddings(260, mean_resizing=False)
    assert same_bits(logits(packed), logits(plain)) and packed.lm_head.weight.requires_grad
    assert packed.lm_head.weight.pack_layout == "compact" and summarize(packed).share_packed > 0.99


def write_adapter(base, folder, kind=AutoModelForCausalLM, **settings):
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "up_proj"], init_lora_weights=False, **settings)
    peft.get_peft_model(kind.from_pretrained(base), config).save_pretrained(folder)
    return folder


def test_an_adapters_folder_loads_its_base(folders, tmp_path, device):
    on_plain, on_packed = (write_adapter(base, tmp_path / base.name, task_type="CAUSAL_LM") for base in folders)
    exact = bitfold.from_pretrained(on_plain, device, exact=True)
    assert same_bits(logits(exact), logits(reference(on_plain, device)))
    expected = logits(bitfold.from_pretrained(on_packed, device))
    assert distance(expected, logits(reference(folders[0], device))) > 0.1
    for kind in (AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        model = kind.from_pretrained(on_packed, device_map=device)
        assert distance(logits(model), expected) < 0.03 and summarize(model).share_packed > 0.9


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"safe": False},
        {"use_dora": True},
        {"grow": True},
        {"grow": True, "target_modules": ["embed_tokens", "lm_head"]},
        {"grow": True, "modules_to_save": ["embed_tokens", "lm_head"]},
        {"grow": True, "trainable_token_indices": [258, 259]},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_an_adapters_folder_gives_the_model_that_was_trained(tmp_path, settings, tied):
    base = saved(tmp_path / "base", tie_word_embeddings=tied, num_hidden_layers=1)
    adapter(init_lora_weights=False, **settings)(trained := reference(base), tmp_path / "adapter")
    model, ids = (
        bitfold.from_pretrained(tmp_path / "adapter", "cpu"),
        torch.tensor([[1, trained.config.vocab_size - 1]]),
    )
    assert distance(model(ids).logits, trained.eval()(ids).logits) < 0.03 and summarize(model).packed_source_bytes


def test_an_adapter_that_cannot_be_used_is_named(folders, tmp_path):
    write_adapter(folders[0], tmp_path / "lora")
    cli("pack", tmp_path / "lora", tmp_path / "out").refused("is a PEFT adapter")
    (tmp_path / "lora/adapter_model.safetensors").write_bytes(b"cut short")
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(reference(folders[0]), prompt).save_pretrained(tmp_path / "prompt")
    for name in ("lora", "prompt"):
        with pytest.raises(BitfoldError, match=f"Cannot apply the adapter .*{name}.*PeftModel"):
            bitfold.from_pretrained(tmp_path / name, "cpu")


def test_an_adapter_brings_its_own_head(folders, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    write_adapter(folders[0], tmp_path, kind, task_type="SEQ_CLS")
    expected = logits(
        peft.PeftModel.from_pretrained(kind.from_pretrained(folders[0]), tmp_path, autocast_adapter_dtype=False)
    )
    assert same_bits(logits(bitfold.from_pretrained(tmp_path, "cpu", exact=True)), expected)
    weights = safetensors.torch.load_file(file := tmp_path / "adapter_model.safetensors")
    safetensors.torch.save_file({name: value.clone() for name, value in weights.items() if "up_proj" not in name}, file)
    with pytest.raises(BitfoldError, match="lacks the tensor .*up_proj"):
        bitfold.from_pretrained(tmp_path, "cpu")


def test_an_adapter_beside_the_weights_is_applied(tmp_path):
    tiny_model().save_pretrained(plain := tmp_path / "plain")
    expected = logits(reference(write_adapter(plain, plain)))
    assert distance(expected, logits(tiny_model())) > 0.1
    for folder in (plain, pack(plain, tmp_path / "packed")):
        assert same_bits(logits(bitfold.from_pretrained(folder, "cpu", exact=True)), expected)
        model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=BitfoldConfig(exact=True))
        assert same_bits(logits(model), expected)


def test_an_adapter_whose_base_is_gone_says_so(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    write_adapter(tmp_path / "base", tmp_path / "adapter")
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(BitfoldError, match="base model of the adapter .*does not exist"):
        bitfold.from_pretrained(tmp_path / "adapter")


def train(model, folder, steps, **options):
    rows = [{"input_ids": ids, "labels": ids} for ids in token_ids(batch=4)]
    settings = {"max_steps": steps, "save_steps": 1, "learning_rate": 0.01, "lr_scheduler_type": "constant"}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, report_to=[], **settings)
    transformers.Trainer(model, arguments, train_dataset=rows).train(**options)
    return model.eval()


def test_trainer_saves_and_resumes_an_adapter_that_holds_the_head(folders, tmp_path):
    def fresh():
        model = AutoModelForCausalLM.from_pretrained(folders[1])
        model.resize_token_embeddings(260, mean_resizing=False)
        config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["lm_head", "embed_tokens"])
        return peft.get_peft_model(model, config)

    before, trained = logits(fresh()), train(fresh(), tmp_path, 2)
    assert distance(logits(trained), before) > 0.1
    resumed = train(fresh(), tmp_path, 2, resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert distance(logits(resumed), logits(trained)) < 0.02


def test_trainer_refuses_frozen_weights_and_can_train_them(folders, tmp_path):
    for model in (AutoModelForCausalLM.from_pretrained(folders[1]), bitfold.compress(reference(folders[0]))):
        with pytest.raises(BitfoldError, match="are frozen.*adapter"):
            train(model, tmp_path / "frozen", 2)
        assert logits(model.eval()).isfinite().all()
    source = model.lm_head.weight.unpack()
    trained = train(AutoModelForCausalLM.from_pretrained(folders[1]).requires_grad_(), tmp_path, 2)
    assert resolve(tmp_path / "checkpoint-2").packed and summarize(trained).share_packed > 0.99
    assert distance(trained.lm_head.weight, source) > 0.1
    fresh = AutoModelForCausalLM.from_pretrained(folders[1]).requires_grad_()
    resumed = train(fresh, tmp_path, 2, resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert distance(logits(resumed), logits(trained)) < 0.02
    flip_bit(tmp_path / "checkpoint-1/model.safetensors", -1000)
    with pytest.raises(BitfoldError, match="is damaged"):
        train(fresh, tmp_path, 2, resume_from_checkpoint=str(tmp_path / "checkpoint-1"))


@pytest.mark.slow
def test_the_trl_example(folders, tmp_path, monkeypatch):
    pytest.importorskip("trl")
    (tmp_path / "data.jsonl").write_text('{"text": "w1 w2 w3 w4 w5"}\n' * 8)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    words = [folders[1], tmp_path / "data.jsonl", tmp_path / "out", "--steps", "8", "--learning-rate", "0.01"]
    monkeypatch.setattr(sys, "argv", ["lora.py", *map(str, words)])
    runpy.run_path(str(ROOT / "examples/python/lora.py"), run_name="__main__")
    merged, base = (AutoModelForCausalLM.from_pretrained(each) for each in (tmp_path / "out/merged", folders[0]))
    assert resolve(tmp_path / "out/merged").packed and summarize(merged).share_packed > 0.99
    ids = torch.tensor([[4, 5, 6, 7, 8]])
    assert merged(ids, labels=ids).loss < 0.9 * base(ids, labels=ids).loss
    on_bf16 = peft.PeftModel.from_pretrained(base, tmp_path / "out/adapter").merge_and_unload()
    assert distance(logits(merged), logits(on_bf16)) < 0.03
