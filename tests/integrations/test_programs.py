"""Programs that are given only a packed folder's name."""

import json
import re
import subprocess
import sys
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import bitfold
from bitfold.errors import BitfoldError
from bitfold.nn import summarize
from support.checkpoints import write_llama
from support.hosts import pack

pytestmark = pytest.mark.slow

TEMPLATE = "{% for m in messages %}w100 {{ m.content }} {% endfor %}w100"


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    return str(pack(write_llama(folder / "plain", chat_template=TEMPLATE), folder / "packed"))


@pytest.mark.parametrize("lora", [True, False])
def test_sft_trainer(packed, tmp_path, lora):
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    settings = trl.SFTConfig(str(tmp_path), max_steps=8, learning_rate=0.01, use_cpu=True, report_to=[])
    rows = datasets.Dataset.from_dict({"text": ["w1 w2 w3 w4 w5"] * 8})
    adapter = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
    trainer = trl.SFTTrainer(packed, settings, train_dataset=rows, peft_config=adapter)
    if not lora:
        with pytest.raises(BitfoldError, match="are frozen"):
            trainer.train()
        return
    trainer.train()
    assert summarize(trainer.model).share_packed > 0.8
    ids = torch.tensor([[4, 5, 6, 7, 8]])
    before, after = (AutoModelForCausalLM.from_pretrained(each) for each in (packed, tmp_path / "checkpoint-8"))
    assert after(ids, labels=ids).loss < 0.9 * before(ids, labels=ids).loss


def test_transformers_serve(packed, monkeypatch):
    for needed in ("fastapi", "openai", "uvicorn"):
        pytest.importorskip(needed)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    messages = [{"role": "user", "content": "w1 w2"}]
    body = json.dumps({"model": packed, "messages": messages, "max_tokens": 6, "temperature": 0}).encode()
    command = ["exec", "transformers", "serve", packed, "--device", "cpu", "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen([sys.executable, "-m", "bitfold", *command], stderr=subprocess.PIPE, text=True) as server:
        try:
            tokenizer = AutoTokenizer.from_pretrained(packed)
            prompt = tokenizer.apply_chat_template(messages, return_tensors="pt")
            expected = bitfold.from_pretrained(packed, "cpu").generate(**prompt, max_new_tokens=6, do_sample=False)
            log = ""
            while not (address := re.search(r"running on (http://127\.0\.0\.1:\d+)", log)):
                log += (line := server.stderr.readline())
                assert line, log
            request = Request(f"{address[1]}/v1/chat/completions", body, {"Content-Type": "application/json"})
            with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
                answer = json.load(response)["choices"][0]["message"]["content"]
        finally:
            server.kill()
    assert answer.split() == tokenizer.decode(expected[0, -6:]).split()
