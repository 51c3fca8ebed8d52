"""`bitfold serve` without an engine."""

import socket
import sys
import time
from contextlib import contextmanager
from importlib import metadata

import psutil
import pytest
import transformers

from bitfold.cli import serve_transformers
from support.checkpoints import cli, edit_json, write_llama

TEMPLATE = "{% for m in messages %}w100 {{ m.content }} {% endfor %}w101"


@pytest.fixture
def model(tmp_path):
    return write_llama(tmp_path / "model", chat_template=TEMPLATE)


@pytest.fixture
def no_engine(monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version("absent" if name in ("vllm", "sglang") else name))


def test_a_missing_package_is_named(model, no_engine, monkeypatch):
    monkeypatch.setattr(serve_transformers, "find_spec", lambda name: name not in ("fastapi", "uvicorn"))
    cli("serve", model).refused("pip install fastapi uvicorn", 'pip install "vllm')


def test_what_cannot_be_served_is_refused_before_the_server_starts(model, no_engine, monkeypatch):
    monkeypatch.setattr("bitfold._core.native.free_bytes", lambda device: 1000)
    cli("serve", model).refused("too little memory")
    edit_json(model / "config.json", lambda config: config.update(quantization_config={"quant_method": "fp8"}))
    cli("serve", model).refused("quantized", "vLLM")


@contextmanager
def serving(folder, log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--engine", "transformers", "--exact", "--device", "cpu", "--port", str(port)]
    with log.open("w") as file:
        process = psutil.Popen([sys.executable, "-m", "bitfold", "serve", folder, *options], stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 600
        while not (open_ports := [each.laddr for each in process.net_connections() if each.status == "LISTEN"]):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        assert open_ports == [("127.0.0.1", port)]
        yield port
    finally:
        children = process.children(recursive=True) if process.poll() is None else []
        process.terminate()
        _, left = psutil.wait_procs([process, *children], timeout=60)
        for each in left:
            each.kill()
    assert not left


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
def test_openais_client_gets_the_bf16_models_answer(model, tmp_path, packed, monkeypatch):
    openai = pytest.importorskip("openai")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(model), [{"role": "user", "content": "w1 w2"}]
    inputs = tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)
    ids = transformers.AutoModelForCausalLM.from_pretrained(model).generate(**inputs, max_new_tokens=6, do_sample=False)
    expected = tokenizer.decode(ids[0, -6:]).split()
    if packed:
        cli("pack", model, model := tmp_path / "packed", "--json").json()
    with serving(model, tmp_path / "log") as port:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        request = {"model": str(model), "messages": messages, "max_tokens": 6, "temperature": 0}
        assert client.chat.completions.create(**request).choices[0].message.content.split() == expected
        chunks = client.chat.completions.create(**request, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices).split() == expected
    log = (tmp_path / "log").read_text()
    assert "An engine would be faster" in log and "Packed 99." in log and "Traceback" not in log
