"""Sources that change, side files that are lost, output that could not be read, and kills while publishing."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch

import bitfold
from bitfold.checkpoint import CheckpointError, atomic_output, files, header, packing, resolve, save_file, threads
from support.checkpoints import cli, contents, flip_bit, matrix, same_bits, tensors, write_model
from support.torch_helpers import tiny_model

FIRST = "model-00001-of-00002.safetensors"


def replace_file(path):
    shutil.copy2(path, path.with_name("next"))
    flip_bit(path.with_name("next"), -1)
    os.replace(path.with_name("next"), path)


def rewrite_keeping_its_time(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # some clocks tick slowly
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    flip_bit(path, -1)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = [replace_file, rewrite_keeping_its_time, lambda path: os.truncate(path, 20), os.unlink]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", [FIRST, "config.json", "tokenizer.json", "model.safetensors.index.json"])
def test_a_source_that_changes_after_it_was_read_is_refused(source, tmp_path, name, change):
    checkpoint, done = resolve(source), []

    def advance(size):
        done.append(size)
        if sum(done) == packing.source_bytes(checkpoint):
            change(source / name)

    with pytest.raises(CheckpointError, match=f"{name} changed while"):
        packing.pack(checkpoint, tmp_path / "out", advance=advance)
    assert os.listdir(tmp_path) == ["source"]


def test_a_file_that_arrives_meanwhile_is_not_left_behind(source, tmp_path):
    with pytest.raises(CheckpointError, match="chat_template.jinja appeared while"):
        packing.pack(resolve(source), tmp_path / "out", advance=lambda _: (source / "chat_template.jinja").touch())


@pytest.mark.parametrize("change", CHANGES)
def test_a_loader_never_mixes_two_versions(source, change):
    checkpoint = resolve(source)
    change(source / FIRST)
    for use in (lambda: checkpoint.read("a.weight"), lambda: checkpoint.check_unused([], False)):
        with pytest.raises(CheckpointError, match=FIRST):
            use()


def test_many_threads_read_one_checkpoint(source, packed, monkeypatch):
    monkeypatch.setattr(threads, "_LEAST_SHARE_BYTES", 1000)
    names, wanted = list(tensors()) * 20, tensors()
    for checkpoint in (resolve(source), resolve(packed)):
        with ThreadPoolExecutor(8) as pool:
            assert all(map(same_bits, pool.map(checkpoint.read, names), map(wanted.get, names)))
    room = torch.empty(10**5, dtype=torch.uint8)
    read = checkpoint.read("b.weight", out=room)
    assert read.blob.data_ptr() == room.data_ptr() and same_bits(read, wanted["b.weight"])
    with pytest.raises(bitfold.BitfoldError, match="bytes or more"):
        checkpoint.read("b.weight", out=room[:10])


def test_a_lost_config_is_made_from_the_guarded_one(source, packed, tmp_path):
    (packed / "config.source.json").unlink()
    assert "less its guards" in cli("unpack", packed, tmp_path / "back").err
    assert json.loads((tmp_path / "back" / "config.json").read_text()) == resolve(source).config


def test_an_adapter_beside_the_weights_travels_with_them(source, tmp_path):
    (source / "adapter_config.json").write_text("{}")
    shutil.copy(source / FIRST, source / "adapter_model.safetensors")
    assert cli("pack", source, tmp_path / "packed", "--json").json()["left_out"] == []
    assert contents(tmp_path / "packed")["adapter_model.safetensors"] == contents(source)[FIRST]


def test_no_writer_publishes_what_the_reader_refuses(source, tmp_path, monkeypatch):
    with pytest.raises(bitfold.BitfoldError, match="no bf16 weights"):
        bitfold.save_pretrained(tiny_model().half(), tmp_path / "out")
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 500)
    cli("pack", source, tmp_path / "out").refused("not written", tmp_path / "out" / "bitfold.json", "limit is 500")
    monkeypatch.setattr(header, "MAX_HEADER_BYTES", 500)
    with pytest.raises(CheckpointError, match="not written"):
        save_file(tmp_path / "out.safetensors", tensors())
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize("stem", ["x" * 60, "x" * 250, "模" * 84])
def test_outputs_with_a_long_common_start_do_not_collide(source, tmp_path, stem):
    with atomic_output.staged(tmp_path / f"{stem}-a"):
        assert cli("pack", source, tmp_path / f"{stem}-b").status == 0
    assert len(os.listdir(tmp_path)) == 3


def each_kill(write, out, snapshots):
    """The folders that a kill before each rename of `write` would leave, with the same inodes."""
    rename, numbers = os.rename, count()

    def snapshot_then_rename(old, new):
        if os.path.dirname(old) == str(out) or os.path.dirname(new) == str(out):
            shutil.copytree(out, snapshots / str(next(numbers)), copy_function=os.link)
        rename(old, new)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "rename", snapshot_then_rename)
        write(out)
    return sorted(snapshots.iterdir())


def test_running_again_finishes_after_a_kill_between_renames(source, packed, tmp_path):
    (tmp_path / "out" / "lost+found").mkdir(parents=True)
    killed = each_kill(lambda out: packing.pack(resolve(source), out), tmp_path / "out", tmp_path / "killed")
    assert len(killed) == len(contents(packed))
    (killed[-1] / FIRST).unlink()
    (killed[-1] / FIRST).write_text("mine")
    cli("pack", source, killed.pop()).refused("already exists")
    for out in killed:
        assert cli("pack", source, out).status == 0 and contents(out) == contents(packed)


def test_the_output_does_not_depend_on_the_threads(tmp_path, monkeypatch):
    source = write_model(tmp_path / "source", {f"w{i}": matrix(16 * (1 + i * 7 % 23), 256, seed=i) for i in range(40)})
    for number in (1, 8):
        monkeypatch.setattr("bitfold.checkpoint.file_writer.THREADS", number)
        packing.pack(resolve(source), tmp_path / str(number))
    assert contents(tmp_path / "1") == contents(tmp_path / "8")
