"""`bitfold serve`, up to the point where it hands the process to an engine."""

import os
from importlib import metadata

import pytest

from bitfold.cli import main


@pytest.fixture
def serve(monkeypatch, capsys):
    """Gives the engine's arguments and environment, or the message with which the command stopped."""

    def run(*arguments, **installed):
        started = []

        def version(package):
            if package not in installed:
                raise metadata.PackageNotFoundError(package)
            return installed[package]

        monkeypatch.setattr(metadata, "version", version)
        monkeypatch.setattr(os, "execve", lambda program, words, environment: started.append((words, environment)))
        with pytest.raises(SystemExit) as stop:
            main(["serve", *arguments])
        assert bool(stop.value.code) != bool(started)
        return started[0] if started else capsys.readouterr().err

    for name in ("VLLM_HOST_IP", "SGLANG_HOST_IP", "BITFOLD_LAYOUT", "BITFOLD_EXACT", "BITFOLD_VERIFY"):
        monkeypatch.delenv(name, raising=False)
    return run


def test_the_engines_flags_pass_unchanged(serve):
    flags = ["-tp", "2", "--served-model-name", "a b; $(c)", "--host=0.0.0.0"]
    words, environment = serve(
        "org/model",
        "--exact",
        *flags,
        "--layout",
        "fast",
        "--skip",
        "lm_head",
        "--skip=*.gate",
        vllm="0.33.1+cu130",
        sglang="1.0.1",
    )
    ours = ["vllm.entrypoints.cli.main", "serve", "org/model", "--quantization", "bitfold"]
    assert words[3:] == ours + flags
    assert [environment.get(f"BITFOLD_{name}") for name in ("LAYOUT", "EXACT", "VERIFY")] == ["fast", "1", None]
    assert environment["BITFOLD_SKIP"] == "lm_head,*.gate"
    assert environment["VLLM_HOST_IP"] == "127.0.0.1"


def test_the_installed_engine_listens_on_loopback_and_several_machines_keep_their_addresses(serve):
    words, environment = serve("org/model", "--nnodes", "2", sglang="1.0.1")
    assert words[3:8] == ["sglang.launch_server", "--model-path", "org/model", "--host", "127.0.0.1"]
    assert "SGLANG_HOST_IP" not in environment


@pytest.mark.parametrize(
    ("flags", "on_loopback"),
    [
        ("-n 2", False),
        ("--nnode=2", False),
        ("-dp 4 -dpa 10.0.0.1", False),
        ("-dp 4 --data_parallel_backend ray", False),
        ("-dpb ray", False),
        ("--kv-transfer-config.kv_connector NixlConnector", False),
        ("--nnodes 1", True),
        ("-dp 2 -ep --data-parallel-size 2 -dpb mp", True),
        ("-tp 2 --distributed-executor-backend mp --config-format hf", True),
    ],
)
def test_workers_leave_loopback_only_for_other_machines(serve, flags, on_loopback):
    assert ("VLLM_HOST_IP" in serve("org/model", *flags.split(), vllm="0.36.0")[1]) == on_loopback


@pytest.mark.parametrize(
    ("arguments", "installed", "message"),
    [
        (["org/model", "--engine", "sglang"], {"vllm": "0.32.0"}, 'SGLang is not installed. Run pip install "sglang'),
        (["org/model"], {"vllm": "0.11.0"}, "does not support vLLM 0.11.0"),
        (["org/model"], {"vllm": "0.37.0rc1"}, "does not support vLLM 0.37.0rc1"),
        (["org/model", "--quantization=fp8"], {"vllm": "0.32.0"}, "fp8 would replace Bitfold"),
        (["--port", "80", "org/model"], {"vllm": "0.32.0"}, "Name the model before"),
        (["./no such folder"], {"vllm": "0.32.0"}, "does not exist"),
        ([__file__], {"vllm": "0.32.0"}, "Give its folder"),
    ],
)
def test_refusals(serve, arguments, installed, message):
    assert message in serve(*arguments, **installed)


def test_an_address_gives_the_engine_its_id_and_revision(serve):
    words, _ = serve("https://huggingface.co/org/model/tree/v2", vllm="0.32.0")
    assert words[5] == "org/model" and words[-2:] == ["--revision", "v2"]


@pytest.mark.parametrize("name", ["BITFOLD_LAYOUT", "BITFOLD_EXACT"])
def test_a_bad_option_in_the_environment_is_named(serve, monkeypatch, name):
    monkeypatch.setenv(name, "maybe")
    assert f"{name} is 'maybe'" in serve("org/model", vllm="0.32.0")
