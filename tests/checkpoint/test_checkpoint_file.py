"""One self-contained packed file."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import xxhash
from safetensors import safe_open
from safetensors.torch import load_file
from safetensors.torch import save_file as save_plain

import bitfold
from bitfold.checkpoint import CheckpointError, resolve, save_file
from bitfold.errors import DamagedError
from support import reference
from support.checkpoints import cli, contents, flip_bit, matrix, same_bits, tensors, write_model

GOLDEN = Path(__file__).parents[1] / "golden" / "files"
METADATA = {"config": '{"größe": 1}', "modelspec.title": "Tiny"}


@pytest.fixture
def plain(tmp_path):
    save_plain(tensors() | {"steps": torch.tensor(7), "none": matrix(0, 4)}, tmp_path / "plain.safetensors", METADATA)
    return tmp_path / "plain.safetensors"


@pytest.fixture
def file(plain):
    cli("pack", plain, plain.with_name("packed.safetensors"), "--json").json()
    return plain.with_name("packed.safetensors")


def test_it_needs_nothing_beside_it(plain, file, tmp_path):
    assert sorted(os.listdir(tmp_path)) == [file.name, plain.name] and file.stat().st_size < 0.8 * plain.stat().st_size
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "config.json").write_text("someone else's")
    moved = file.rename(tmp_path / "elsewhere" / "renamed.safetensors")
    assert cli("verify", moved, "--against", plain).status == 0
    assert cli("unpack", moved, tmp_path / "back.safetensors").status == 0
    assert (tmp_path / "back.safetensors").read_bytes() == plain.read_bytes()
    with safe_open(moved, "pt") as opened:
        assert opened.metadata().items() > METADATA.items() == resolve(moved).metadata.items()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("layout", ["compact", "fast"])
def test_the_golden_files_follow_the_specification(layout, version, tmp_path):
    golden = GOLDEN / f"manifest-{version}" / f"{layout}.safetensors"
    data, source = golden.read_bytes(), (GOLDEN / "source.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    manifest = json.loads(header["__metadata__"]["bitfold.manifest"])
    (entry,) = manifest["weights"].values() if version == 1 else [manifest]
    assert manifest["version"] == version
    text = entry["source_header"].encode()
    rebuilt = len(text).to_bytes(8, "little") + text
    for name in sorted(entry["tensors"], key=lambda name: json.loads(text)[name]["data_offsets"]):
        record, (first, end) = entry["tensors"][name], header[name]["data_offsets"]
        stored = data[start + first : start + end]
        assert xxhash.xxh3_64_hexdigest(stored) == record["xxh3"]
        assert record["layout"] == (layout if name == "proj.weight" else None)
        stored = reference.decode(stored).tobytes() if record["layout"] else stored
        assert hashlib.sha256(stored).hexdigest() == record["sha256"]
        rebuilt += stored
    assert rebuilt == source
    assert cli("unpack", golden, tmp_path / "back.safetensors").status == 0
    assert cli("pack", GOLDEN / "source.safetensors", tmp_path / "again.safetensors", "--layout", layout).status == 0
    newest = (GOLDEN / "manifest-2" / golden.name).read_bytes()
    assert contents(tmp_path) == {"back.safetensors": source, "again.safetensors": newest}


def test_the_golden_shards_of_a_host_s_save_follow_the_specification():
    source, tables = load_file(GOLDEN / "source.safetensors"), []
    for shard in sorted((GOLDEN / "manifest-2/saved").glob("*.safetensors")):
        with safe_open(shard, "pt") as file:
            manifest = json.loads(file.metadata()["bitfold.manifest"])
            assert manifest["version"] == 2 and "source_header" not in manifest
            tables.append(manifest["tensors"])
            for name in file.keys():  # noqa: SIM118
                record, stored = (
                    manifest["tensors"][name],
                    file.get_tensor(name).reshape(-1).view(torch.uint8).numpy().tobytes(),
                )
                assert xxhash.xxh3_64_hexdigest(stored) == record["xxh3"]
                decoded = reference.decode(stored).tobytes() if record["layout"] else stored
                assert decoded == source[name].reshape(-1).view(torch.uint8).numpy().tobytes()
    assert len(tables) == 2 and tables[0] == tables[1] and tables[0].keys() == source.keys()
    assert all(
        same_bits(value, source[name]) for name, value in resolve(GOLDEN / "manifest-2/saved").stream(verify=True)
    )


def test_what_a_file_cannot_hold_is_reported_or_refused(source, file, tmp_path):
    cli("pack", source, tmp_path / "out.safetensors").refused("several weight files")
    one = write_model(tmp_path / "one")
    cli("pack", one, file).refused("already exists")
    cli("pack", file, tmp_path / "out.safetensors").refused("already packed")
    report = cli("pack", one, tmp_path / "out.safetensors", "--json").json()
    assert report["left_out"] == ["config.json", "tokenizer.json"]
    shutil.move(tmp_path / "out.safetensors", one / "model.safetensors")
    assert resolve(one).packed and same_bits(resolve(one).read("a.weight"), tensors()["a.weight"])


def test_a_manifest_that_was_copied_onto_plain_tensors_is_ignored(plain, file, tmp_path):
    with safe_open(file, "pt") as opened:
        save_plain(load_file(plain), tmp_path / "copy.safetensors", opened.metadata())
    assert not resolve(tmp_path / "copy.safetensors").packed


def test_damage_is_named(file):
    whole = file.read_bytes()
    for position, words in [(-600, ["b.weight", "checksum"]), (whole.index(b"source_header") + 40, ["manifest"])]:
        flip_bit(file, position)
        cli("verify", file).refused(*words)
        cli("unpack", file, file.with_name("back.safetensors")).refused(*words)
        flip_bit(file, position)
    file.write_bytes(whole.replace(b'version\\":2', b'version\\":7'))
    cli("verify", file).refused("version 7", "Upgrade")
    assert len(os.listdir(file.parent)) == 2


def test_tensors_that_another_library_read_are_checked_and_not_copied(plain, file):
    checkpoint, stored = resolve(file), {name: value.clone() for name, value in load_file(file).items()}
    for name, value in load_file(plain).items():
        assert same_bits(checkpoint.check_and_wrap(name, stored[name], verify=True), value)
    assert checkpoint.check_and_wrap("a.weight", stored["a.weight"]).blob.data_ptr() == stored["a.weight"].data_ptr()
    for name in ("a.weight", "norm.weight"):
        stored[name].view(torch.uint8)[-100] ^= 1
        with pytest.raises(DamagedError, match=name):
            checkpoint.check_and_wrap(name, stored[name])


def test_a_state_dict_is_saved_as_one_file(tmp_path, device):
    given = {name: value.to(device) for name, value in tensors().items()}
    given["a.weight"] = bitfold.pack(given["a.weight"], "fast")
    save_file(file := tmp_path / "saved.safetensors", given, METADATA | {"bitfold.manifest": "stale"})
    saved = resolve(file)
    assert [saved.tensors[name].layout for name in given] == ["fast", "compact", None]
    assert saved.metadata == METADATA | {"format": "pt"}
    with pytest.raises(CheckpointError, match="already exists"):
        save_file(file, given)
    for wrong, metadata in [({"a": 1}, None), ({}, None), (given, {"steps": 1})]:
        with pytest.raises(bitfold.BitfoldError, match="Cannot save"):
            save_file(tmp_path / "other.safetensors", wrong, metadata)
    assert os.listdir(tmp_path) == [file.name]
    cli("unpack", file, tmp_path / "back.safetensors", "--json").json()
    assert all(same_bits(load_file(tmp_path / "back.safetensors")[name], value) for name, value in tensors().items())
