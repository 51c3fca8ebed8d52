"""The kinds of files that people really have."""

import codecs
import json
import os
import pickle
import shutil

import pytest
import torch
from safetensors.torch import save_file

import bitfold
from bitfold.checkpoint import CheckpointError, resolve
from released.make import HERE
from support.checkpoints import (
    INDEX,
    cli,
    contents,
    edit_json,
    matrix,
    same_bits,
    tensors,
    write_llama,
    write_model,
    write_shards,
)

SECOND = "model-00002-of-00002.safetensors"


def assert_is_the_model(name, **options):
    read = list(resolve(name, **options).stream())
    assert sorted(name for name, _ in read) == sorted(tensors())
    assert all(same_bits(value, tensors()[name]) for name, value in read)


def round_trip(source, tmp_path):
    report = cli("pack", source, tmp_path / "packed", "--json").json()
    assert cli("verify", tmp_path / "packed", "--against", source, "--json").json()["ok"]
    assert cli("unpack", tmp_path / "packed", tmp_path / "back", "--json").json()["warnings"] == []
    return report, contents(tmp_path / "back")


def test_the_index_decides(tmp_path):
    source = write_shards(tmp_path / "source", ("first part.safetensors", "model.safetensors-00002-of-2.safetensors"))
    model = contents(source)
    for stray in ("old.safetensors", "consolidated.safetensors", "._first part.safetensors"):
        save_file({"a.weight": matrix(64, 256, seed=9), "other": matrix(64, 256)}, source / stray)
    (source / "optimizer.pt").write_bytes(b"x")
    (source / ".env").write_text("secret")
    assert_is_the_model(source)
    report, back = round_trip(source, tmp_path)
    assert report["tensors"] == 3 and back == model
    assert report["left_out"] == ["consolidated.safetensors", "old.safetensors", "optimizer.pt"]
    assert_is_the_model(tmp_path / "packed")


def test_a_tensor_in_two_shards_is_loaded_once_and_restored_twice(tmp_path):
    source = write_shards(tmp_path / "source")
    write_model(source, tensors() | {"a.weight": matrix(64, 256, seed=9)}, SECOND)
    report, back = round_trip(source, tmp_path)
    assert report["tensors"] == 3 and back == contents(source)
    assert_is_the_model(source)
    assert_is_the_model(tmp_path / "packed")


def test_folders_without_an_index(tmp_path):
    assert_is_the_model(write_model(tmp_path / "one", name="consolidated.safetensors"))
    assert_is_the_model(write_model(tmp_path / "variant", name="model.bf16.safetensors"))
    (write_shards(tmp_path / "shards") / INDEX).unlink()
    assert_is_the_model(tmp_path / "shards")
    (tmp_path / "shards" / SECOND).unlink()
    with pytest.raises(CheckpointError, match="1 of 2 shards"):
        resolve(tmp_path / "shards")
    write_model(tmp_path / "one", name="other.safetensors")
    with pytest.raises(CheckpointError, match="several checkpoints.*Name one"):
        resolve(tmp_path / "one")
    assert_is_the_model(tmp_path / "one" / "other.safetensors")


def test_a_single_file_leaves_its_neighbours_alone(tmp_path):
    save_file(tensors(), source := tmp_path / "weights v2.safetensors")
    (tmp_path / "diary.txt").write_text("private")
    assert round_trip(source, tmp_path)[1] == {source.name: source.read_bytes()}
    cli("unpack", tmp_path / "packed", tmp_path / "again.safetensors", "--json").json()
    assert (tmp_path / "again.safetensors").read_bytes() == source.read_bytes()


def _cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def _dangle(path):
    path.unlink()
    path.symlink_to("../blobs/gone")


LFS = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
FAULTS = {
    "shard": (lambda f: (f / SECOND).unlink(), [SECOND, INDEX, "missing"]),
    "tensor": (lambda f: edit_json(f / INDEX, lambda i: i["weight_map"].update(gone=SECOND)), ["gone", SECOND]),
    "cut data": (lambda f: _cut(f / SECOND, -1), [SECOND, "truncated"]),
    "cut header": (lambda f: _cut(f / SECOND, 30), [SECOND, "truncated"]),
    "empty": (lambda f: _cut(f / SECOND, 0), [SECOND, "truncated"]),
    "longer": (lambda f: (f / SECOND).write_bytes((f / SECOND).read_bytes() + b"\n"), [SECOND, "after its last"]),
    "pointer": (lambda f: (f / SECOND).write_text(LFS), [SECOND, "git lfs pull"]),
    "index pointer": (lambda f: (f / INDEX).write_text(LFS), [INDEX, "git lfs pull"]),
    "tokenizer pointer": (lambda f: (f / "tokenizer.json").write_text(LFS), ["tokenizer.json", "git lfs pull"]),
    "web page": (lambda f: (f / SECOND).write_text("<!DOCTYPE html><html>"), [SECOND, "web page"]),
    "link": (lambda f: _dangle(f / SECOND), [SECOND, "link"]),
    "pipe": (lambda f: ((f / SECOND).unlink(), os.mkfifo(f / SECOND)), [SECOND, "regular file"]),
    "cut index": (lambda f: _cut(f / INDEX, 20), [INDEX, "JSON"]),
    "no map": (lambda f: (f / INDEX).write_text("{}"), [INDEX, "weight_map"]),
    "escape": (lambda f: edit_json(f / INDEX, lambda i: i["weight_map"].update(x="../x")), [INDEX, "../x"]),
    "config": (lambda f: (f / "config.json").write_text("{'a': 1}"), ["config.json", "line 1"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_source_is_named_and_nothing_is_written(tmp_path, fault):
    damage, words = FAULTS[fault]
    damage(write_shards(tmp_path / "source"))
    cli("pack", tmp_path / "source", tmp_path / "new" / "out").refused(*words)
    assert os.listdir(tmp_path) == ["source"]


def test_a_snapshot_of_links_under_an_awkward_path(tmp_path):
    blobs = write_shards(tmp_path / "blobs")
    snapshot = tmp_path / "mes modèles [v2] 模型" / "snapshot"
    snapshot.mkdir(parents=True)
    for path in blobs.iterdir():
        (snapshot / path.name).symlink_to(f"../../blobs/{path.name}")
    before = contents(blobs)
    assert round_trip(snapshot, snapshot.parent)[1] == before == contents(blobs)
    assert not any(path.is_symlink() for path in (snapshot.parent / "packed").iterdir())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows(tmp_path, encoding):
    source = write_shards(tmp_path / "source")
    config = resolve(source).config
    (source / "modules.json").write_text("[]")
    for path in source.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding, newline="\r\n")
    assert round_trip(source, tmp_path)[1] == contents(source)
    assert resolve(source).config == resolve(tmp_path / "packed").config == config
    with resolve(source).readable_folder() as folder:
        assert not (folder / "tokenizer.json").read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16))
        assert (folder / "modules.json").read_bytes() == b"[]"


def test_other_tensors_are_kept_and_reported(tmp_path):
    others = {
        "fp32": matrix(64, 256).float() / 3,
        "fp16": matrix(3, 5).half(),
        "fp8": matrix(7).to(torch.float8_e4m3fn),
        "steps": torch.tensor(2**40),
        "mask": torch.tensor([True, False, True]),
        "empty": matrix(0, 64),
        "noise": torch.randint(-(2**15), 2**15, (64, 256), dtype=torch.int16).view(torch.bfloat16),
    }
    packable = {"conv": matrix(64, 32, 3, 3), "experts": matrix(4, 48, 256), "ünï\u001b/x": matrix(64, 256)}
    source = write_model(tmp_path / "source", others | packable)
    report, back = round_trip(source, tmp_path)
    assert back == contents(source) and report["packed_tensors"] == 3
    assert report["unchanged"]["F32, not bf16"] == {"tensors": 1, "bytes": 64 * 256 * 4}
    assert report["unchanged"]["no smaller when packed"]["tensors"] == 1
    assert sum(kept["tensors"] for kept in report["unchanged"].values()) == len(others)
    for decode in (False, True):
        for name, value in resolve(tmp_path / "packed").stream(decode=decode, verify=True):
            assert isinstance(value, bitfold.PackedTensor) == (name in packable and not decode)
            assert same_bits(value, (others | packable)[name])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("command", ["pack", "run"])
def test_nothing_to_pack(tmp_path, command):
    def attempt(source):
        return cli(command, source, *([tmp_path / "out"] if command == "pack" else []))

    source = write_model(tmp_path / "source", {"a": matrix(64, 256).half()})
    attempt(source).refused("no bf16 weights", "1 float16", "dtype=torch.bfloat16")
    (source / "model.safetensors").write_bytes(pickle.dumps(Trap(tmp_path / "ran"), protocol=2))
    attempt(source).refused("model.safetensors", "pickle")
    (source / "model.safetensors").rename(source / "pytorch_model.bin")
    attempt(source).refused("pytorch_model.bin", "save_pretrained")
    attempt(source / "pytorch_model.bin").refused("pytorch_model.bin", "pickles")
    (source / "pytorch_model.bin").unlink()
    attempt(source).refused("no safetensors weights")
    (source / "model.gguf").write_bytes(b"GGUF\x03" + bytes(64))
    attempt(source).refused("GGUF", "bf16")
    attempt(source / "model.gguf").refused("GGUF", "bf16")
    attempt(tmp_path / "absent").refused("absent", "does not exist")
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize("lenient", [False, True])
def test_plain_transformers_refuses_a_packed_folder(tmp_path, lenient, without_bitfold):
    import transformers

    cli("pack", write_llama(tmp_path / "source"), tmp_path / "packed", "--json").json()
    for kind in (transformers.AutoModelForCausalLM, transformers.AutoModel, transformers.LlamaForCausalLM):
        with pytest.raises(ValueError, match=r"bitfold\.from_pretrained"):
            kind.from_pretrained(tmp_path / "packed", ignore_mismatched_sizes=lenient)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "packed")("w0 w1").input_ids == [3, 4]


def test_the_guard_holds_for_a_vision_model_s_text_part(tmp_path, without_bitfold):
    import transformers

    source = write_model(tmp_path / "source")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "vocab_size": 32, "intermediate_size": 32}
    transformers.Llama4Config(text_config=sizes | {"intermediate_size_mlp": 32}).save_pretrained(source)
    cli("pack", source, tmp_path / "packed", "--json").json()
    assert resolve(tmp_path / "packed").config == resolve(source).config
    with pytest.raises(ValueError, match=r"bitfold\.from_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed", ignore_mismatched_sizes=True)


def test_a_packed_file_needs_nothing_of_its_folder(tmp_path):
    cli("pack", write_model(tmp_path / "source"), tmp_path / "packed", "--json").json()
    assert_is_the_model(shutil.copy(tmp_path / "packed" / "model.safetensors", tmp_path))


def test_a_file_of_version_1_without_its_manifest_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="bitfold.json"):
        resolve(shutil.copy(HERE / "560baa9/packed/model.safetensors", tmp_path))


@pytest.mark.parametrize(("stem", "chosen"), [("model", 1), ("diffusion_pytorch_model", 2)])
def test_of_a_file_and_an_index_it_takes_what_the_host_takes(tmp_path, stem, chosen):
    (write_shards(tmp_path) / INDEX).rename(tmp_path / f"{stem}.safetensors.index.json")
    write_model(tmp_path, name=f"{stem}.safetensors")
    assert len(resolve(tmp_path).shards) == chosen


def test_an_index_that_lists_the_usual_file_is_not_an_older_save_s(tmp_path):
    assert_is_the_model(write_shards(tmp_path, ("model.safetensors", "model-mtp.safetensors")))


def test_a_variant_does_not_stand_in_for_pickled_default_weights(tmp_path):
    (write_model(tmp_path, name="model.tuned.safetensors") / "pytorch_model.bin").touch()
    with pytest.raises(CheckpointError, match="pytorch_model.bin"):
        resolve(tmp_path)
    assert_is_the_model(tmp_path, variant="tuned")


def test_no_cast_drops_a_quantised_model_s_scales(tmp_path):
    source = write_model(
        tmp_path / "source", {"a.weight": matrix(64, 256).to(torch.float8_e4m3fn), "a.weight_scale": torch.ones(1)}
    )
    for flags in ([], ["--dtype", "bfloat16"]):
        cli("pack", source, tmp_path / "out", *flags).refused("already quantised", "a.weight_scale")
