import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import pytest

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure():
    # A developer's own `bitfold tune` would change the routes that tests expect.
    os.environ["BITFOLD_TUNING"] = os.devnull


@cache
def has_gpu():
    import torch

    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    slow = config.getoption("--slow") or "slow" in config.getoption("markexpr")
    for item in items:
        if "real_model" in item.fixturenames and not os.environ.get("BITFOLD_TEST_MODEL"):
            item.add_marker(pytest.mark.hub)
        if item.get_closest_marker("slow") and not slow:
            item.add_marker(pytest.mark.skip(reason="slow: pass --slow"))
        elif item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU, Ampere or later"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def calls(monkeypatch, device):
    """What the captured `generate()` ran, counted by name."""
    from support.tiny_decoders import (  # they import transformers, which most tests do without
        count_calls,
        without_cudnn,
    )

    with without_cudnn():
        yield count_calls(monkeypatch)


@pytest.fixture(scope="session")
def real_model():
    """A folder of real bf16 weights, as a str: $BITFOLD_TEST_MODEL (which may lack a tokenizer), or else SmolLM2."""
    if folder := os.environ.get("BITFOLD_TEST_MODEL"):
        return folder
    from huggingface_hub import snapshot_download

    return snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")


@pytest.fixture
def without_bitfold(monkeypatch):
    """Leaves the hosts as they are in a program that never imports Bitfold."""
    for host in ("transformers", "diffusers"):
        if find_spec(host):
            methods = import_module(f"{host}.quantizers.auto")
            monkeypatch.delitem(methods.AUTO_QUANTIZER_MAPPING, "bitfold")
            monkeypatch.delitem(methods.AUTO_QUANTIZATION_CONFIG_MAPPING, "bitfold")


@pytest.fixture
def start_with_route(monkeypatch):
    """Sets BITFOLD_ROUTE as if the process had just started."""
    from bitfold._core.routes import planning

    def forget():
        for remembered in (planning._asked, planning._options, planning._plan, planning._call):
            remembered.cache_clear()

    yield lambda route: (monkeypatch.setenv("BITFOLD_ROUTE", route), forget())
    forget()
