"""Addresses pasted from a browser."""

import re

import pytest

import bitfold
from bitfold.checkpoint import CheckpointError
from bitfold.checkpoint.addresses import hub_name
from support.checkpoints import cli, contents, write_llama
from support.hub import mock_hub

HUB = "https://huggingface.co"


@pytest.mark.parametrize(
    ("address", "name", "revision"),
    [
        ("o/m", "o/m", None),
        (f"{HUB}/o/m", "o/m", None),
        (f"{HUB}/o/m/?library=transformers#usage", "o/m", None),
        ("hf.co/o/m", "o/m", None),
        ("www.huggingface.co/o/m.git", "o/m", None),
        (f"{HUB}/o/m/discussions/3", "o/m", None),
        (f"{HUB}/o/m/tree/main", "o/m", "main"),
        (f"{HUB}/o/m/tree/refs%2Fpr%2F4/text_encoder", "o/m/text_encoder", "refs/pr/4"),
        (f"{HUB}/o/m/tree/refs/pr/4", "o/m", "refs/pr/4"),
        (f"{HUB}/o/m/commit/abc123", "o/m", "abc123"),
        (f"{HUB}/o/m/blob/v2/config.json", "o/m", "v2"),
        (f"{HUB}/o/m/resolve/main/a%20b/w.safetensors?download=true", "o/m/a b/w.safetensors", "main"),
    ],
)
def test_what_an_address_names(address, name, revision):
    assert hub_name(address) == (name, revision)
    assert hub_name(address, "mine") == (name, "mine")


@pytest.mark.parametrize(
    "address", [HUB, f"{HUB}/o", f"{HUB}/datasets/o/d", f"{HUB}/spaces/o", "https://a.invalid/o/m"]
)
def test_any_other_address_is_refused_by_its_whole_text(address):
    with pytest.raises(CheckpointError, match=f"{re.escape(address)} is not a model's page"):
        hub_name(address)


def test_commands_and_loaders_take_an_address(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.models["owner/model"] = contents(write_llama(tmp_path / "model"))
        address = f"{hub.url}/owner/model/tree/main"
        assert cli("fit", address, "--json").json()["parameters"] == bitfold.from_pretrained(address).num_parameters()
        assert cli("run", address, "-p", "w1", "--max-new-tokens", 2, "--json").json()["new_tokens"] == 2
        cli("pack", address, tmp_path / "packed", "--json").json()
        cli("verify", tmp_path / "packed", "--against", address, "--json").json()
