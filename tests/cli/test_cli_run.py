import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from bitfold._core import abi
from support.chats import pipe_in
from support.checkpoints import cli, contents, edit_json, flip_bit, matrix, word_tokenizer, write_llama
from support.hub import mock_hub

TEMPLATE = "{% for m in messages %}{{ 'w100' if m.role == 'user' else 'w101' }} {{ m.content }} {% endfor %}w101"
SHORT = ("--max-new-tokens", 6)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model"), chat_template=TEMPLATE)


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "copy")


def continuation(folder, text, device="cpu"):
    """What the bf16 model says, without Bitfold."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    ids = torch.tensor([tokenizer.encode(text)], device=device)
    new = plain.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True)


def test_the_answer_is_streamed_and_the_figures_are_kept_apart(model, device):
    result = cli("run", model, "--prompt", "w1 w2", "--exact", "--device", device, *SHORT)
    assert result.out == continuation(model, "w100 w1 w2 w101", device) + "\n", result.err
    assert "saving" in result.err and "tokens a second" in result.err and "--max-new-tokens" in result.err


@pytest.mark.parametrize(("layout", "cache"), [("compact", "bf16"), ("fast", "packed")])
def test_json(model, device, layout, cache):
    options = "--layout", layout, "--kv-cache", cache, "--device", device
    report = cli("run", model, "--prompt", "w1 w2", "--json", *options, *SHORT).json()
    assert report["layout"] == layout and report["device"].startswith(device)
    assert (report["prompt_tokens"], report["new_tokens"], report["stop"]) == (4, 6, "length")
    assert 0.65 < report["packed_bytes"] / report["bf16_bytes"] < 0.8 and report["tokens_per_second"] > 0
    assert len(report["text"].split()) == 6 and bool(report["kv_cache_bytes"]) == (cache == "packed")


def test_a_chat_remembers_until_it_is_cleared(model, monkeypatch):
    pipe_in(monkeypatch, "w1\n\nw2\n/clear\nw1\n/exit\nw3\n")
    first, second, third = cli("run", model, "--exact", "--device", "cpu", "--json", *SHORT).json()["turns"]
    assert second["text"] == continuation(model, f"w100 w1 w101 {first['text']} w100 w2 w101")
    assert (third["text"], third["prompt_tokens"]) == (first["text"], 3)


def test_a_long_chat_forgets_its_start(model, monkeypatch):
    pipe_in(monkeypatch, ("w1 " * 20 + "\n") * 3)
    turns = cli("run", model, "--json", *SHORT).json()["turns"]
    assert [turn["prompt_tokens"] for turn in turns] == [22, 50, 50]
    assert cli("run", model, "--prompt", "w1 " * 60, "--json").json()["stop"] == "context"
    cli("run", model, "--prompt", "w1 " * 70).refused("72 tokens", "64")


def test_a_packed_base_model_saved_on_windows(copy, tmp_path, monkeypatch):
    (copy / "chat_template.jinja").unlink()
    expected = continuation(copy, "w1 w2")
    for path in copy.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    cli("pack", copy, tmp_path / "packed", "--json").json()
    for folder in (copy, tmp_path / "packed"):
        pipe_in(monkeypatch, "w1\nw2\n")
        assert cli("run", folder, "--prompt", "-", "--exact", "--device", "cpu", *SHORT).out == expected + "\n"
    flip_bit(tmp_path / "packed" / "model.safetensors", 9000)
    cli("run", tmp_path / "packed", "--prompt", "w1").refused("damaged", ".weight")


def test_tensors_that_the_model_ignores_are_reported_and_kept(copy, tmp_path):
    weights = {name: value.clone() for name, value in load_file(copy / "model.safetensors").items()}
    save_file(weights | {"mtp.head.weight": matrix(64, 256)}, copy / "model.safetensors", {"format": "pt"})
    cli("pack", copy, tmp_path / "packed", "--json").json()
    result = cli("run", tmp_path / "packed", "--prompt", "w1", *SHORT)
    assert result.status == 0 and "mtp.head.weight" in result.err
    cli("unpack", tmp_path / "packed", tmp_path / "back", "--json").json()
    assert contents(tmp_path / "back") == contents(copy)


@pytest.mark.parametrize("place", ["alone", "with its tokenizer", "beside packed weights", "over fp32"])
def test_an_adapter(model, copy, tmp_path, place):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(copy)
    settings = peft.LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False, lora_alpha=64)
    peft.get_peft_model(base, settings).save_pretrained(folder := tmp_path / "adapter")
    tokenizer = word_tokenizer(chat_template=TEMPLATE.replace("w100", "w7") if "tokenizer" in place else TEMPLATE)
    tokenizer.save_pretrained(reference := shutil.copytree(folder, tmp_path / "reference"))
    text = tokenizer.apply_chat_template([{"role": "user", "content": "w1"}], tokenize=False)
    expected, options = continuation(reference, text), ["--exact", "--device", "cpu"]
    assert expected != continuation(model, text)
    if place == "with its tokenizer":
        folder = reference
    elif place == "beside packed weights":
        cli("pack", copy, tmp_path / "packed", "--json").json()
        folder = shutil.copytree(folder, tmp_path / "packed", dirs_exist_ok=True)
        assert cli("eval", folder, "--tokens", 16, "--max-new-tokens", 0, *options, "--json").json()["logits_identical"]
    elif place == "over fp32":
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).save_pretrained(copy)
        options += ["--dtype", "bfloat16"]
    assert cli("run", folder, "--prompt", "w1", *options, *SHORT, "--json").json()["text"] == expected
    if place == "alone":
        shutil.rmtree(copy)
        cli("run", folder, "--prompt", "w1").refused("base model", copy)


def test_refusals(copy):
    cli("run", copy, "--prompt", " ").refused("empty")
    cli("run", copy, "--prompt", "w1", "--device", "gpu").refused("'gpu'", "cuda")
    cli("run", copy, "--prompt", "w1", "--device", "cuda:99").refused("cuda:99")
    edit_json(copy / "config.json", lambda config: config.update(intermediate_size=512))
    cli("run", copy, "--prompt", "w1").refused("mlp", "config.json")
    edit_json(copy / "config.json", lambda config: config.update(intermediate_size=256, architectures=["LlamaModel"]))
    cli("run", copy, "--prompt", "w1").refused("LlamaModel", "chat model")
    (copy / "tokenizer.json").write_text("{")
    cli("run", copy, "--prompt", "w1").refused("tokenizer")
    for path in copy.glob("tokenizer*"):
        path.unlink()
    cli("run", copy, "--prompt", "w1").refused("no tokenizer")


@pytest.mark.slow
@pytest.mark.hub
def test_the_first_command_of_the_readme():
    result = cli("run", "HuggingFaceTB/SmolLM2-135M-Instruct", "--prompt", "What is the capital of France?")
    assert "Paris" in result.out and "instead of 269.0 MB" in result.err


@pytest.mark.parametrize("quickest", ["compact", "fast"])
def test_a_stored_layout_that_is_slow_here_is_pointed_out(model, tmp_path, monkeypatch, quickest):
    monkeypatch.setattr(abi, "choose_layout", lambda *_: abi.LAYOUTS[quickest])
    cli("pack", model, tmp_path / "packed", "--json").json()
    command = "run", tmp_path / "packed", "--prompt", "w1", "--device", "cpu", *SHORT
    assert ("--layout fast" in cli(*command).err) == (quickest == "fast")
    advised = cli(*command, "--layout", "fast", "--json")
    assert advised.json()["layout"] == "fast" and "slower" not in advised.err


def test_a_model_that_cannot_fit_is_refused_before_it_is_downloaded(model, tmp_path, monkeypatch):
    held = cli("run", model, "-p", "w1", "--layout", "compact", "--json", *SHORT).json()["packed_bytes"]
    command = "run", "owner/model", "-p", "w1", "--device", "cpu", *SHORT
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.models["owner/model"] = contents(model)
        monkeypatch.setattr("bitfold._core.native.free_bytes", lambda device: int(0.9 * held))
        cli(*command).refused("too little memory", "owner/model", "bitfold fit")
        monkeypatch.setattr("bitfold._core.native.free_bytes", lambda device: held)
        cli(*command, "--layout", "fast").refused("--layout compact")
        assert "model.safetensors" not in hub.downloads
        assert cli(*command, "--layout", "compact").status == 0 and "model.safetensors" in hub.downloads
