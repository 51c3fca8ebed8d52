import json
import os
import shutil
import subprocess
import sys

import pytest

import bitfold
from bitfold._core import abi
from bitfold.reports.doctor import checks, selftest


def test_a_working_machine_passes(device):
    report = bitfold.doctor()
    passed = {check["name"] for check in report["checks"] if check["status"] == "ok"}
    assert {"library", "header", "torch", "self-test, " + ("cpu" if device == "cpu" else "cuda:0")} <= passed
    assert report["ok"], str(report)


def test_a_missing_library_fails_with_a_remedy(tmp_path):
    environment = os.environ | {"BITFOLD_LIBRARY": str(tmp_path / "none.so")}
    run = subprocess.run([sys.executable, "-m", "bitfold", "doctor", "--json"], env=environment, capture_output=True)
    (problem,) = [check for check in json.loads(run.stdout)["checks"] if check["status"] == "problem"]
    assert (run.returncode, problem["name"], problem["remedy"]) == (1, "library", "Unset BITFOLD_LIBRARY.")


def test_the_self_test_sees_a_wrong_product(monkeypatch):
    linear = bitfold.linear
    monkeypatch.setattr(bitfold, "linear", lambda x, packed: linear(x, packed) * 1.02)
    with pytest.raises(ArithmeticError, match="product is wrong"):
        selftest.check("cpu")


HEALTHY = {"driver": 13000, "built": 13000, "capability": 90, "torch_gpus": 1, "version": "9.0", "crash": False}


@pytest.mark.parametrize(
    ("fault", "name", "remedy"),
    [
        ({"driver": 12040}, "driver", "Update the driver"),
        ({"built": 0}, "driver", "BITFOLD_CUDA=all"),
        ({"capability": 75}, "GPU 0", "Ampere"),
        ({"torch_gpus": 0}, "torch on GPU", "Install a torch"),
        ({"version": "2.9.1+cu128"}, "torch", "torch>=2.11"),
        ({"crash": True}, "self-test, cuda:0", "report it"),
    ],
)
def test_each_problem_has_its_remedy(monkeypatch, fault, name, remedy):
    machine = HEALTHY | fault
    told = {"torch": {"cuda": None, "gpus": machine["torch_gpus"]}, "cpu": {"failure": None}}
    told |= {} if machine["crash"] else {"cuda:0": {"failure": None}}
    info = abi.DeviceInfo(name=b"A GPU", capability=machine["capability"], supported=machine["capability"] >= 80)
    monkeypatch.setattr(abi, "_installed_driver", lambda: machine["driver"])
    monkeypatch.setattr(abi, "cuda_version", lambda: machine["built"])
    monkeypatch.setattr(abi, "device_count", lambda: 1)
    monkeypatch.setattr(abi, "get_device_info", lambda index: info)
    monkeypatch.setattr(checks, "_version", lambda package: machine["version"] if package == "torch" else "9.0")
    monkeypatch.setattr(checks, "_run_self_test", lambda devices: (told, "crashed"))
    report = checks.doctor()
    assert [check["name"] for check in report["checks"] if check["status"] == "problem"] == [name]
    assert not report["ok"]
    assert remedy in str(report)


def test_the_prefix_for_c_programs_is_printed_if_it_is_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(abi, "header_path", lambda: tmp_path / "include/bitfold.h")
    assert [check.status for check in checks._examples()] == ["note", "note"]
    (tmp_path / "lib").mkdir()
    (tmp_path / "examples/c").mkdir(parents=True)
    (tmp_path / "examples/c/Makefile").touch()
    found = [(check.name, check.status, check.detail) for check in checks._examples()]
    assert found == [("C prefix", "ok", str(tmp_path)), ("C examples", "ok", str(tmp_path / "examples"))]


@pytest.mark.skipif("BITFOLD_LIBRARY" in os.environ or os.name == "nt", reason="needs an installed package, and make")
def test_the_packages_c_example_builds_with_that_prefix(tmp_path):
    prefix, examples = (check.detail for check in checks._examples())
    shutil.copytree(f"{examples}/c", tmp_path / "c")
    subprocess.run(["make", "-s", "-C", tmp_path / "c", f"PREFIX={prefix}"], check=True)
    assert subprocess.run([tmp_path / "c/check"], capture_output=True).returncode == 2  # it starts, and asks for files
