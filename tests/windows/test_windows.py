"""What works differently on Windows. These import no torch, which is slow to start under wine."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from bitfold._core import abi
from bitfold.checkpoint import atomic_output, files, resolve
from bitfold.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows, or wine")

GOLDEN = Path(__file__).parents[1] / "golden/files"
SOURCE = GOLDEN / "source.safetensors"

BEFORE_PUBLISHING = """
import os, signal
from bitfold.checkpoint import atomic_output
signal.signal(signal.SIGINT, signal.default_int_handler)
atomic_output._publish = lambda *_: {}
"""


def bitfold(*arguments, before=""):
    program = f"{before}\nfrom bitfold.cli import main\nmain()"
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, encoding="utf-8", input="")


def status(*arguments):
    """Runs a command in this process, which is quicker."""
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code


@pytest.mark.parametrize("layout", ["compact", "fast"])
def test_a_file_packs_as_on_linux_and_comes_back_whole(layout, tmp_path):
    packed, back = tmp_path / "模型 one.safetensors", tmp_path / "back.safetensors"
    assert status("pack", SOURCE, packed, "--layout", layout) == 0
    assert packed.read_bytes() == (GOLDEN / f"manifest-2/{layout}.safetensors").read_bytes()
    assert status("verify", packed, "--against", SOURCE) == 0
    assert status("unpack", packed, back) == 0
    assert back.read_bytes() == SOURCE.read_bytes()


def test_an_empty_folder_is_filled_and_a_full_one_is_kept(tmp_path, capsys):
    (out := tmp_path / "out").mkdir()
    assert status("pack", SOURCE, out) == 0
    assert status("pack", SOURCE, out) == 1 and "already exists" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["out"] and "bitfold.json" in os.listdir(out)


def test_two_writers_do_not_share_an_output(tmp_path):
    with atomic_output.staged(out := tmp_path / "模型") as work:  # which the pipe must carry too
        (work / "first").touch()
        assert f"Another process is writing {out}" in bitfold("pack", SOURCE, out).stderr
    assert os.listdir(tmp_path) == [out.name] and os.listdir(out) == ["first"]


@pytest.mark.parametrize("name", ["SIGINT", "SIGBREAK"])
def test_an_interrupt_leaves_nothing(name, tmp_path):
    ended = bitfold(
        "pack", SOURCE, tmp_path / "out", before=BEFORE_PUBLISHING.format(f"signal.raise_signal(signal.{name})")
    )
    assert (ended.returncode, len(ended.stderr.split("bitfold: "))) == (128 + signal.Signals[name], 2)
    assert os.listdir(tmp_path) == []


def test_a_killed_run_frees_its_lock(tmp_path):
    assert bitfold("pack", SOURCE, tmp_path / "out", before=BEFORE_PUBLISHING.format("os._exit(9)")).returncode == 9
    assert os.listdir(tmp_path) == [".out.bitfold-partial"]
    assert status("pack", SOURCE, tmp_path / "out") == 0
    assert os.listdir(tmp_path) == ["out"]


def test_a_closed_pipe_is_named():
    ended = bitfold("--version", before="import os; reader, writer = os.pipe(); os.dup2(writer, 1); os.close(reader)")
    assert (ended.returncode, ended.stderr.count("\n")) == (141, 1)


def test_exec_waits_and_passes_on_words_and_status(tmp_path):
    (script := tmp_path / "a b.py").write_text("import sys; print('bitfold' in sys.modules, sys.argv[1:]); sys.exit(7)")
    ended = bitfold("exec", script, 'c "d" & e', "")
    assert (ended.returncode, ended.stdout) == (7, """True ['c "d" & e', '']\n""")


@pytest.mark.parametrize("path", [r"C:\no\model", "C:/no/model", r"models\absent"])
def test_a_missing_path_is_not_sought_on_the_hub(path):
    with pytest.raises(files.CheckpointError, match="does not exist"):
        resolve(path, local_files_only=True)


def test_a_manifest_cannot_name_a_device_a_stream_or_a_drive():
    assert not any(map(files.is_plain_name, ["NUL", "a/com1.json", "CONOUT$", "a:b", "C:/a", ".. /a", "a.", "a?"]))
    assert all(map(files.is_plain_name, ["config.json", "vae/null.txt", ".gitattributes"]))


def test_the_library_can_be_freed_while_its_threads_live(tmp_path):
    library = ctypes.CDLL(str(shutil.copy(abi.library_path(), tmp_path / "copy.dll")))
    weights, size = (ctypes.c_uint16 * 2048**2)(), ctypes.c_uint64()
    workspace = ctypes.create_string_buffer(abi.pack_workspace(2048, 2048, abi.HOST))
    context = abi.Context(None, ctypes.addressof(workspace), len(workspace), 4)
    library.bitfold_pack_measure.argtypes = abi.SIGNATURES["pack_measure"][1]
    assert library.bitfold_pack_measure(weights, 2048, 2048, abi.LAYOUT_FAST, abi.HOST, context, size) == 0
    assert ctypes.windll.kernel32.FreeLibrary(ctypes.c_void_p(library._handle))
    assert library.bitfold_api_version() == abi.API_VERSION
