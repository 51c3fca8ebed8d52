"""The frame that every command runs in."""

import os
import subprocess
import sys

import pytest
import torch

import bitfold
from bitfold import checkpoint
from bitfold.cli.app import COMMANDS
from support.checkpoints import cli, write_model


def test_help_and_file_commands_import_no_torch(tmp_path):
    code = f"""
import sys
from bitfold.cli import main
commands = [["--help"], ["--version"], ["pack", "source", "packed"], ["verify", "packed"], ["unpack", "packed", "back"]]
for arguments in commands + [[name, "--help"] for name in {COMMANDS}]:
    try:
        main(arguments)
    except SystemExit as done:
        assert done.code == 0, arguments
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    write_model(tmp_path / "source")
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    result = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
    )
    assert result.returncode == 0, result.stderr
    assert f"bitfold {bitfold.__version__}\n" in result.stdout


def test_results_go_to_stdout_and_progress_to_stderr(tmp_path):
    result = cli("pack", write_model(tmp_path / "source"), tmp_path / "[red]out\x1b[2J")
    assert "Packing" in result.err and "Packing" not in result.out
    assert "[red]out\\x1b[2J: 82.4 kB ->" in result.out


@pytest.mark.parametrize(
    "arguments", [["pakc"], ["pack"], ["pack", "a", "b", "--layout", "zip"], ["run", "a", "--max-new-tokens", "0"]]
)
def test_usage_errors(arguments):
    result = cli(*arguments)
    assert result.status == 2 and result.err.count("Error:") == 1 and not result.out


def wrapped():
    error = RuntimeError("conversion failed")
    error.__cause__ = bitfold.BitfoldError("the real cause")
    return error


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (MemoryError(), 1, "This machine ran out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), 1, "This machine ran out of memory"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate"), 1, "The GPU ran out of memory"),
        (KeyboardInterrupt(), 130, "Interrupted"),
        (wrapped(), 1, "bitfold: the real cause\n"),
        (KeyError("\x1b[2J"), 1, "KeyError"),
    ],
)
def test_any_failure_is_one_line(monkeypatch, error, status, words):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(checkpoint, "resolve", fail)
    result = cli("verify", "anything")
    assert (result.status, result.out) == (status, "")
    assert words in result.err and result.err.count("\n") == 1 and "\x1b" not in result.err


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe(tmp_path, flags):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "bitfold", "pack", write_model(tmp_path / "source"), tmp_path / "out", *flags]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert result.returncode == 141 and result.stderr.splitlines()[1:] == [
        "bitfold: The output was closed before all of it was written."
    ]
