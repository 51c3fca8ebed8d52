"""Packed folders that are damaged, or made to mislead."""

import json
import os
import random
import shutil

import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load, save_file

from bitfold.checkpoint import CheckpointError, files, header, packing, resolve
from bitfold.errors import BitfoldError, DamagedError, NewerFormatError
from support.checkpoints import (
    cli,
    contents,
    edit_json,
    flip_bit,
    same_bits,
    tensors,
    write_model,
)

WEIGHTS, MANIFEST = "model.safetensors", "bitfold.json"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    packing.pack(resolve(write_model(folder / "source")), folder / "packed")
    return folder / "packed"


@pytest.fixture
def packed(original, tmp_path):
    return shutil.copytree(original, tmp_path / "packed")


def manifest_of(packed):
    return json.loads(header.read_header(packed / WEIGHTS).metadata["bitfold.manifest"])


def rewrite(packed, change=None, match_checksums=False, manifest=None):
    data = load((packed / WEIGHTS).read_bytes())
    manifest = manifest or manifest_of(packed)
    if change:
        change(data)
    for name, record in manifest["tensors"].items() if match_checksums else ():
        if record["layout"]:
            record.update(xxh3=xxhash.xxh3_64_hexdigest(data[name].numpy().data), bytes=len(data[name]))
    save_file(data, packed / WEIGHTS, {"bitfold": "2", "bitfold.manifest": json.dumps(manifest)})


def assert_refused_everywhere(packed, error, *words):
    with pytest.raises(error) as raised:
        list(resolve(packed).stream(verify=True))
    assert all(word in str(raised.value) for word in words)
    cli("verify", packed).refused(*words)
    cli("unpack", packed, packed.with_name("out")).refused(*words)
    assert os.listdir(packed.parent) == ["packed"]


@pytest.mark.parametrize("name", ["b.weight", "norm.weight"])
def test_a_flipped_bit_names_its_tensor(packed, name):
    entries = header.read_header(packed / WEIGHTS)
    flip_bit(packed / WEIGHTS, len(entries.to_bytes()) + entries.entries[name].start + 400)
    with pytest.raises(DamagedError, match=name):
        resolve(packed).read(name)
    assert_refused_everywhere(packed, DamagedError, name, "checksum")


def test_a_missing_tensor_is_named(packed):
    rewrite(packed, lambda stored: stored.pop("b.weight"))
    assert_refused_everywhere(packed, DamagedError, "b.weight", "missing")
    del (manifest := manifest_of(packed))["tensors"]["b.weight"]
    rewrite(packed, manifest=manifest)
    assert_refused_everywhere(packed, DamagedError, "b.weight")
    (packed / WEIGHTS).unlink()
    cli("verify", packed).refused("no safetensors weights")


def test_a_newer_version_is_named(packed):
    rewrite(packed, lambda stored: stored["a.weight"][4:5].fill_(7), match_checksums=True)
    assert_refused_everywhere(packed, NewerFormatError, "a.weight", "7", "Upgrade")
    rewrite(packed, manifest={"format": "bitfold", "version": 9})
    assert_refused_everywhere(packed, NewerFormatError, "version 9", "Upgrade")


def test_the_source_s_hash_catches_what_a_matched_checksum_hides(packed):
    rewrite(packed, lambda stored: stored["a.weight"][4000:4001].bitwise_xor_(1), match_checksums=True)
    assert not same_bits(resolve(packed).read("a.weight"), tensors()["a.weight"])
    assert_refused_everywhere(packed, DamagedError, "a.weight", "SHA-256")


CHANGES = {
    "another tensor's pack": lambda stored: stored.update({"a.weight": stored["b.weight"].clone()}),
    "cut short": lambda stored: stored.update({"a.weight": stored["a.weight"][:-16].clone()}),
    "more rows": lambda stored: stored["a.weight"][10:11].fill_(9),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_pack_is_validated_even_if_its_checksum_matches(packed, change):
    rewrite(packed, CHANGES[change], match_checksums=True)
    for decode in (False, True):
        with pytest.raises(DamagedError, match="a.weight"):
            resolve(packed).read("a.weight", decode=decode)


@pytest.mark.parametrize("name", ["../out", "/tmp/out", "a/../../out", "", ".", "a\\b", "a\0", "a//b"])
@pytest.mark.parametrize("field", ["weights", "files"])
def test_no_name_leaves_the_folder(packed, field, name):
    edit_json(packed / MANIFEST, lambda listed: listed[field].update({name: "0" * 64}))
    assert name not in resolve(packed).files
    cli("verify", packed).refused("not a plain path")


def test_a_link_cannot_smuggle_another_file_into_the_output(packed, tmp_path):
    (tmp_path / "secret").write_text("secret")
    (packed / "tokenizer.json").unlink()
    (packed / "tokenizer.json").symlink_to(tmp_path / "secret")
    assert "tokenizer.json" in cli("unpack", packed, tmp_path / "out", "--json").json()["warnings"][0]
    assert b"secret" not in contents(tmp_path / "out").values()


def test_components_do_not_nest(packed):
    (packed / "loop").symlink_to(".")
    (packed / "modules.json").write_text('[{"path": "loop"}]')
    assert resolve(packed).components["loop"].components == {}


def test_limits_are_refused_without_reading_the_file(packed, tmp_path, monkeypatch):
    with open(huge := tmp_path / "huge.safetensors", "wb") as file:
        file.write((files.MAX_HEADER_BYTES + 1).to_bytes(8, "little") + b"{")
    with pytest.raises(CheckpointError, match="limit is 100,000,000"):
        resolve(huge)
    with pytest.raises(CheckpointError, match="17 dimensions"):
        header.parse_header(json.dumps({"a": {"dtype": "U8", "shape": [1] * 17, "data_offsets": [0, 1]}}), "file")
    with monkeypatch.context() as patch:
        patch.setattr(header, "MAX_TENSORS", 2)
        with pytest.raises(CheckpointError, match="3 tensors"):
            resolve(packed)
    edit_json(packed / MANIFEST, lambda manifest: manifest["files"].update({f"f{i}": "" for i in range(10_000)}))
    cli("verify", packed).refused("limit is 10,000")
    (packed / MANIFEST).write_text("[" * 100_000)
    cli("verify", packed).refused("not valid JSON")
    os.truncate(packed / MANIFEST, 1 << 34)
    cli("verify", packed).refused("limit is 268,435,456")
    assert resolve(packed).tensors.keys() == tensors().keys()


def assert_refused_or_unharmed(packed):
    try:
        read = dict(resolve(packed).stream())
    except BitfoldError:
        return
    assert read.keys() == tensors().keys() and all(same_bits(read[name], value) for name, value in tensors().items())


def test_no_flipped_bit_in_a_header_or_the_manifest_changes_a_weight(packed):
    choose = random.Random(0)
    for name, size in [
        (WEIGHTS, header.read_header(packed / WEIGHTS).data_start),
        (MANIFEST, (packed / MANIFEST).stat().st_size),
    ] * 150:
        position = choose.randrange(size)
        flip_bit(packed / name, position)
        assert_refused_or_unharmed(packed)
        flip_bit(packed / name, position)


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=4)
    | st.sampled_from(["a.weight", "fast"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places(inner)


@pytest.mark.parametrize("kind", ["packed", "saved from memory", "inventory"])
def test_no_value_in_the_manifest_crashes_the_reader(packed, kind):
    fields = json.loads((packed / MANIFEST).read_text()) if kind == "inventory" else manifest_of(packed)
    text = json.dumps({key: value for key, value in fields.items() if kind == "packed" or "header" not in key})

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, len(list(places(json.loads(text)))) - 1), JSON)
    def check(place, value):
        manifest = json.loads(text)
        parent, key = list(places(manifest))[place]
        parent[key] = value
        (packed / MANIFEST).write_text(json.dumps(manifest)) if kind == "inventory" else rewrite(
            packed, manifest=manifest
        )
        assert_refused_or_unharmed(packed)

    check()
