"""What the releases stored opens whole, and calls that follow the last one's docs still bind."""

import hashlib
import json
import re
import subprocess
import sys

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file

import bitfold
from bitfold._core import abi
from bitfold.checkpoint import resolve
from released.make import HERE, PROMPT, TOKENS, WINDOW, command, digests, file_digests, find, flags, parameters, states
from support.c_header import ROOT
from support.torch_helpers import assert_accurate, random, same_bits

FIRST, LAST = HERE / "560baa9", HERE / "08f51e1"
SETTINGS = ("layout", "exact", "merge", "verify")
each_release = pytest.mark.parametrize("release", [FIRST, LAST], ids=lambda folder: folder.name)
each_folder = pytest.mark.parametrize(
    "folder", [FIRST / "packed", FIRST / "saved", LAST / "hosted"], ids=lambda f: f.name
)


def facts(release):
    return json.loads((release / "facts.json").read_text())


def unpickled(path):
    return torch.load(path, weights_only=False)


@each_folder
def test_a_folder_loads_whole(folder, device):
    model = bitfold.from_pretrained(folder, device=device, verify=True)
    assert bitfold.nn.summarize(model).share_packed > 0.8
    assert digests(model.cpu().state_dict()) == facts(folder.parent)["model"]


@each_folder
def test_a_folder_loads_through_transformers(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert digests(model.state_dict()) == facts(folder.parent)["model"]


def test_a_folder_gives_its_source_back(tmp_path):
    command("unpack", FIRST / "packed", tmp_path / "source")
    assert file_digests(tmp_path / "source") == facts(FIRST)["source"]


@pytest.mark.parametrize("folder", [FIRST / "saved", LAST / "hosted"], ids=lambda folder: folder.name)
def test_a_saved_folder_verifies(folder):
    command("verify", folder)


def test_a_single_file_gives_its_tensors_and_its_source_back(tmp_path):
    wanted, file = facts(LAST)["file"], resolve(LAST / "file.safetensors")
    assert file.packed and digests({name: file.read(name) for name in file.tensors}) == wanted["tensors"]
    command("unpack", LAST / "file.safetensors", tmp_path / "source.safetensors")
    assert hashlib.sha256((tmp_path / "source.safetensors").read_bytes()).hexdigest() == wanted["source"]


@each_release
def test_a_state_dict_loads_without_running_code(release):
    bitfold.PackedTensor  # noqa: B018 (tells torch that packs are safe to load)
    state = torch.load(release / "state_dict.pt", weights_only=True)
    assert isinstance(state["attention.k_proj.weight"], bitfold.PackedTensor)
    assert digests(state) == facts(release)["module"]


@each_release
def test_a_module_loads_in_a_process_that_has_not_imported_bitfold(release):
    code = f"import torch; print(type(torch.load({str(release / 'module.pt')!r}, weights_only=False).head.weight))"
    assert "PackedTensor" in subprocess.check_output([sys.executable, "-c", code], text=True)


@each_release
def test_a_module_runs(release):
    module, x = unpickled(release / "module.pt"), random(3, 128)
    assert digests(module.state_dict()) == facts(release)["module"] and module.head.weight is module.embedding.weight
    for layer in (*module.attention.values(), module.head):
        assert_accurate(layer(x), x, layer.weight.unpack(), layer.bias)
    assert module.norm(x).dtype == torch.bfloat16 and module.norm.weight.dtype == torch.float32
    up, down = module.experts.up_proj.unpack()[1], module.experts.down_proj.unpack()[1]
    routed = module.experts(x, torch.ones(3, 1, dtype=torch.long), torch.ones(3, 1))
    torch.testing.assert_close(routed, (x @ up.T).relu() @ down.T, atol=0.02, rtol=0.02)


def needs_its_transformers(release):
    """A pickle holds transformers' own objects too, which an older transformers cannot read."""
    if Version(transformers.__version__) < Version(written := facts(release)["pickled model"]["transformers"]):
        pytest.skip(f"pickled with transformers {written}")


@each_release
def test_a_transformers_model_runs_and_saves(release, tmp_path):
    needs_its_transformers(release)
    model, wanted = unpickled(release / "model.pt"), facts(release)["pickled model"]["tensors"]
    assert digests(model.state_dict()) == wanted and bitfold.nn.summarize(model).share_packed > 0.9
    expected = load_file(release / "logits.safetensors")["logits"].float()
    with torch.no_grad():
        assert (model(PROMPT).logits - expected).norm() < 0.02 * expected.norm()
    assert model.generate(PROMPT, max_new_tokens=2, do_sample=False)[0, 4] == expected[0, -1].argmax()
    model.save_pretrained(tmp_path)
    assert resolve(tmp_path).packed == (release == LAST)  # transformers itself loaded only that one
    assert digests(bitfold.from_pretrained(tmp_path, device="cpu").state_dict()) == wanted


@each_release
@pytest.mark.parametrize(("file", "sequences"), [("cache.pt", [0, 1]), ("beams.pt", [1, 0, 1])])
def test_a_cache_reads_back_and_grows(release, file, sequences):
    cache = unpickled(release / file)
    assert type(cache) is bitfold.PackedCache and list(cache.skipped) == [3] and cache.get_seq_length() == TOKENS
    for layer in range(4):
        held = [each[sequences] for each in states(layer)]
        more = [each[:, :, :20] for each in held]  # enough to finish the last page
        first = TOKENS - WINDOW + 1 if layer == 1 else 0
        for found, old, new in zip(cache.update(*more, layer), held, more, strict=True):
            assert same_bits(found, torch.cat([old[:, :, first:], new], 2))
        step = [each[:, :, :1] for each in held]
        first = first and first + 20
        for found, *parts in zip(cache.update(*step, layer), held, more, step, strict=True):
            assert same_bits(found, torch.cat(parts, 2)[:, :, first:])


@each_release
def test_an_empty_cache_fills(release):
    cache = unpickled(release / "empty_cache.pt")
    cache.update(*states(0), 0)
    assert same_bits(cache.layers[0].keys, states(0)[0]) and "1 of 4 layers packed" in repr(cache)


@pytest.mark.parametrize("name", facts(LAST)["functions"])
def test_a_documented_call_still_binds(name):
    released, today = facts(LAST)["functions"][name], parameters(find(*name.split(":")))
    if name in ("bitfold:compress", "bitfold:from_pretrained"):  # the docs gave their settings only as keywords
        released = [[each, "KEYWORD_ONLY" if each in SETTINGS else kind, default] for each, kind, default in released]
    positional = [parameter for parameter in released if parameter[1].startswith("POSITIONAL")]
    assert today[: len(positional)] == positional
    assert [parameter for parameter in released if parameter not in today] == []
    assert [new for new in today if new not in released and new[2] is None and not new[1].startswith("VAR")] == []


def test_flags_remain():
    today = flags()
    for name, released in facts(LAST)["commands"].items():
        assert set(released) <= set(today[name]), name


def test_a_program_built_on_the_released_header_runs(tmp_path):
    library, program = abi.library_path(), tmp_path / "multiply"
    linking = [library, f"-Wl,-rpath,{library.parent}", "-o", program]
    subprocess.run(["c++", f"-I{LAST / 'include'}", ROOT / "examples/cpp/multiply.cpp", *linking], check=True)
    assert "0 of 500 outputs are wrong" in subprocess.check_output([program], text=True)


@pytest.mark.parametrize("header", ["bitfold.h", "bitfold_decoding.h"])
def test_released_declarations_are_unchanged_or_have_an_upgrade_step(header):
    def declarations(folder):
        text = re.sub(r"/\*.*?\*/", "", (folder / "include" / header).read_text(), flags=re.DOTALL)
        found = re.findall(
            r"^BITFOLD_API .*?;|^typedef struct .*?\}|BITFOLD_\w+ = -?\d+", text, re.DOTALL | re.MULTILINE
        )
        return {" ".join(declaration.split()) for declaration in found}

    gone = [re.search(r"(\w+)\(|$", each)[1] for each in declarations(LAST) - declarations(ROOT)]
    assert declarations(LAST) and gone == ["bitfold_kv_spill_map"] * (header == "bitfold_decoding.h")
    assert all(f"`{name}`" in (ROOT / "CHANGELOG.md").read_text() for name in gone)
