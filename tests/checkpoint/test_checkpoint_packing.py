"""pack, unpack, verify and save: what they write, and what a failure leaves."""

import hashlib
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import xxhash
from safetensors.torch import load_file, save_file

import bitfold
from bitfold.checkpoint import CheckpointError, atomic_output, packing, resolve, state_dicts, verifying
from support import reference
from support.checkpoints import (
    break_decoding,
    cli,
    contents,
    flip_bit,
    matrix,
    same_bits,
    tensors,
    write_model,
)
from support.torch_helpers import tiny_model


def script(code, *arguments):
    """Runs the command line in a new process, after `code`."""
    command = [sys.executable, "-c", f"{code}\nfrom bitfold.cli import main\nmain()", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("layout", ["compact", "fast"])
def test_a_reader_needs_only_the_documents(tmp_path, layout):
    source = write_model(tmp_path / "source", tensors() | {"0 odd": torch.ones(3, dtype=torch.uint8)})
    cli("pack", source, tmp_path / "packed", "--layout", layout, "--json").json()
    data = (tmp_path / "packed" / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    file = json.loads(header["__metadata__"]["bitfold.manifest"])
    source_header = file["source_header"].encode()
    rebuilt = len(source_header).to_bytes(8, "little") + source_header
    for name in sorted(file["tensors"], key=lambda name: json.loads(source_header)[name]["data_offsets"]):
        record, (first, end) = file["tensors"][name], header[name]["data_offsets"]
        stored = data[start + first : start + end]
        assert xxhash.xxh3_64_hexdigest(stored) == record["xxh3"]
        assert record["layout"] == (layout if len(record["shape"]) == 2 else None)
        if record["layout"]:
            assert (start + first) % 16 == 0 and (header[name]["dtype"], header[name]["shape"]) == ("U8", [len(stored)])
            stored = reference.decode(stored).tobytes()
        assert hashlib.sha256(stored).hexdigest() == record["sha256"]
        rebuilt += stored
    assert rebuilt == (source / "model.safetensors").read_bytes()
    assert load_file(tmp_path / "packed" / "model.safetensors").keys() == file["tensors"].keys()


def test_another_writer_s_file_comes_back_byte_for_byte(tmp_path):
    """Its header is indented, unsorted and unpadded, its data misaligned, and one of its types unknown."""
    weights = matrix(64, 256).view(torch.uint8).numpy().tobytes()
    fields = {
        "w": {"shape": [64, 256], "data_offsets": [3, 3 + len(weights)], "dtype": "BF16"},
        "__metadata__": {"note": "café"},
        "nibbles": {"dtype": "F4", "shape": [6], "data_offsets": [0, 3]},
    }
    header = json.dumps(fields, indent=3, ensure_ascii=False).encode() + b"\n"
    (file := tmp_path / "odd.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"abc" + weights)
    packing.pack(resolve(file), tmp_path / "packed")
    assert resolve(tmp_path / "packed").tensors["w"].layout == "compact"
    packing.unpack(resolve(tmp_path / "packed"), tmp_path / "back")
    assert contents(tmp_path / "back") == {file.name: file.read_bytes()}


def test_packing_checks_its_round_trip(source, tmp_path, monkeypatch):
    break_decoding(monkeypatch)
    cli("pack", source, tmp_path / "out").refused("a.weight", "does not decode")
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize("command", ["pack", "unpack"])
def test_nothing_is_replaced_or_written_through(source, packed, tmp_path, command):
    given = source if command == "pack" else packed
    (tmp_path / "file").write_text("mine")
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "alias").symlink_to(given)
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))
    for out in (source, packed, tmp_path / "file"):
        cli(command, given, out).refused(out, "already exists")
    for out in ("link", "dangling"):
        cli(command, given, tmp_path / out).refused("symbolic link")
    for out in (given / "inside", tmp_path / "alias" / "inside"):
        cli(command, given, out).refused("inside")
    cli(command, given, tmp_path / "file" / "out").refused("Cannot write")
    assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before
    (tmp_path / ".out.bitfold-partial").symlink_to(source)
    assert cli(command, given, tmp_path / "out").status == 0
    assert contents(source) == {name[7:]: data for name, data in before[0].items() if name.startswith("source/")}


def test_an_empty_folder_is_filled(source, packed, tmp_path, monkeypatch):
    for name in ("empty", "current"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "current")
    for out in (tmp_path / "empty", "."):
        assert cli("pack", source, out).status == 0
        assert sorted(os.listdir(out)) == sorted(os.listdir(packed))


def test_output_that_appears_meanwhile_is_kept(source, tmp_path):
    def intrude(count):
        (tmp_path / "out").mkdir(exist_ok=True)
        (tmp_path / "out" / "mine").write_text("mine")

    with pytest.raises(CheckpointError, match="already exists"):
        packing.pack(resolve(source), tmp_path / "out", advance=intrude)
    assert contents(tmp_path / "out") == {"mine": b"mine"} and len(os.listdir(tmp_path)) == 2


def test_two_writers_do_not_share_an_output(source, tmp_path):
    with atomic_output.staged(tmp_path / "out") as work:
        (work / "first").write_text("first")
        cli("pack", source, tmp_path / "out").refused("Another process")
    assert contents(tmp_path / "out") == {"first": b"first"}


SIGNAL_AT_SECOND_TENSOR = """
import os
from bitfold.checkpoint import Checkpoint
stored = Checkpoint.stored
Checkpoint.stored = lambda *given: (given[1].name == "b.weight" and os.kill(os.getpid(), {}), stored(*given))[1]
"""
FILE_SIZE_LIMIT = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (30000, 30000))"
ENDINGS = {
    "kill": (SIGNAL_AT_SECOND_TENSOR.format(signal.SIGKILL.value), -9, ""),
    "terminate": (SIGNAL_AT_SECOND_TENSOR.format(signal.SIGTERM.value), 143, "SIGTERM"),
    "ctrl-c": (
        "import signal; signal.signal(2, signal.default_int_handler)" + SIGNAL_AT_SECOND_TENSOR.format(2),
        130,
        "Interrupted",
    ),
    "full disk": (FILE_SIZE_LIMIT, 1, "Make room"),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("command", ["pack", pytest.param("unpack", marks=pytest.mark.slow)])
def test_running_again_finishes_the_job(source, packed, tmp_path, command, ending):
    given, wanted = (source, packed) if command == "pack" else (packed, source)
    code, status, word = ENDINGS[ending]
    before = contents(source), contents(packed)
    ended = script(code, command, given, tmp_path / "out")
    assert ended.returncode == status and word in ended.stderr and len(ended.stderr.splitlines()) == bool(word)
    leftovers = set(os.listdir(tmp_path)) - {"source", "packed"}
    assert leftovers == ({".out.bitfold-partial"} if ending == "kill" else set())
    assert (contents(source), contents(packed)) == before
    assert cli(command, given, tmp_path / "out").status == 0
    assert contents(tmp_path / "out") == contents(wanted) and len(os.listdir(tmp_path)) == 3


def test_too_little_room_is_refused_at_the_start(source, tmp_path, monkeypatch):
    usage = atomic_output.shutil.disk_usage(tmp_path)
    monkeypatch.setattr(atomic_output.shutil, "disk_usage", lambda path: usage._replace(free=1000))
    cli("pack", source, tmp_path / "out").refused("needs at least")
    assert os.listdir(tmp_path) == ["source"]


def peak_bytes(*command):
    report = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    ended = script(f"import atexit; atexit.register(lambda: {report})", *command)
    assert ended.returncode == 0, ended.stderr
    return int(ended.stdout.split()[-1]) * 1024


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("shape", [(16, 1 << 22), (256, 1 << 18), (1 << 21, 32)])
def test_memory_keeps_its_bound_for_any_shape(tmp_path, shape):
    block = matrix(1024, 1024).repeat(64, 1).view(shape)
    source = write_model(tmp_path / "source", {"a": block, "b": block.clone()})
    for command in [("pack", source, tmp_path / "packed"), ("unpack", tmp_path / "packed", tmp_path / "back")]:
        assert peak_bytes(*command) < 2 * block.nbytes + 100e6


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_checkpoint(tmp_path):
    block = matrix(2048, 2048)
    peaks = []
    for count in (4, 24):
        source = write_model(tmp_path / f"source{count}", {f"w{i}": block.clone() for i in range(count)})
        packed, back = tmp_path / f"packed{count}", tmp_path / f"back{count}"
        commands = [("pack", source, packed), ("verify", packed, "--against", source), ("unpack", packed, back)]
        peaks.append([peak_bytes(*command) for command in commands])
        assert back.exists()
    assert (np.subtract(peaks[1], peaks[0]) < 5 * block.nbytes).all()


def test_verify_finds_each_difference_from_the_source(packed, tmp_path):
    other = tensors() | {"extra": matrix(4)}
    other["a.weight"].view(torch.int16)[-1, -1] ^= 1
    other["b.weight"] = other["b.weight"].view(256, 96)
    del other["norm.weight"]
    result = cli("verify", packed, "--against", write_model(tmp_path / "other", other), "--json")
    result.refused("first of 4 faults")
    faults = json.loads(result.out)["faults"]
    assert sorted(fault.split()[1] for fault in faults) == ["a.weight", "b.weight", "extra", "norm.weight"]
    assert cli("verify", packed, "--against", write_model(tmp_path / "same")).status == 0


def test_changed_side_files_fail_verify_but_do_not_lock_the_weights_in(source, packed, tmp_path):
    flip_bit(packed / "tokenizer.json", 3)
    (packed / "config.json").write_text('{"edited": true}')
    cli("verify", packed).refused("has changed", "first of 2")
    assert resolve(packed).config == {"edited": True}
    assert len(cli("unpack", packed, tmp_path / "back", "--json").json()["warnings"]) == 2
    assert contents(tmp_path / "back") == contents(source) | {"tokenizer.json": contents(packed)["tokenizer.json"]}


def test_the_wrong_kind_of_folder(source, packed, tmp_path):
    cli("pack", packed, tmp_path / "out").refused("already packed")
    cli("unpack", source, tmp_path / "out").refused("not packed")
    cli("verify", source).refused("not packed")
    cli("unpack", packed, tmp_path / "out.safetensors").refused("several weight files")


def test_a_host_may_deal_the_stored_tensors_into_any_shards(tmp_path, device):
    plain = {"flag": torch.tensor([True]), **tensors(), "fp32": torch.ones(3), "tiny": matrix(2, 2), "none": matrix(0)}
    plain["turned"] = matrix(256, 64).T
    given = {name: value.to(device) for name, value in plain.items()}
    given |= {name: bitfold.pack(given[name], "fast") for name in ("a.weight", "tiny")}
    given["turned"] = bitfold.pack(given["turned"].T, "fast").T
    state, metadata = state_dicts.stored_form(given.items(), "compact", {})
    (tmp_path / "saved").mkdir()
    for number in range(3):
        shard = tmp_path / f"saved/model-{number + 1}-of-3.safetensors"
        save_file(dict(list(state.items())[number::3]), shard, metadata)
    saved = resolve(tmp_path / "saved")
    assert len(saved.shards) > 2 and verifying.verify(saved) == []
    layouts = {name: info.layout for name, info in saved.tensors.items() if info.layout}
    assert layouts == {"a.weight": "fast", "b.weight": "compact", "turned": "fast"}
    packing.unpack(saved, tmp_path / "back")
    back = {
        name: value for file in (tmp_path / "back").glob("*.safetensors") for name, value in load_file(file).items()
    }
    assert back.keys() == plain.keys() == resolve(tmp_path / "back").tensors.keys()
    assert all(same_bits(back[name], plain[name]) for name in plain)


def test_save_pretrained_joins_a_tokenizer_but_replaces_nothing(tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "tokenizer.json").write_text("{}")
    (out / "config.json").write_text("mine")
    with pytest.raises(CheckpointError, match="config.json already exists"):
        bitfold.save_pretrained(model := tiny_model(), out)
    (out / "config.json").unlink()
    with pytest.raises(bitfold.BitfoldError, match="meta"):
        bitfold.save_pretrained(tiny_model().to("meta"), out)
    assert os.listdir(out) == ["tokenizer.json"]
    bitfold.save_pretrained(model, out)
    before = contents(out)
    with pytest.raises(CheckpointError, match="already exists"):
        bitfold.save_pretrained(model, out)
    assert contents(out) == before
    packing.unpack(resolve(out), back := tmp_path / "back")
    assert (back / "tokenizer.json").read_text() == "{}" and b"itfold" not in b"".join(contents(back).values())
