"""The node pack's manifest and archive."""

import subprocess
import sys
import tomllib
from zipfile import ZipFile

import pytest

import bitfold
from bitfold._core import abi
from support.c_header import ROOT

# Stands in for ComfyUI, and for a machine that has nothing of Bitfold's needs beyond those that the pack may count on.
PROGRAM = """
import importlib, sys
from unittest.mock import MagicMock

for name in ("accelerate", "huggingface_hub", "matplotlib", "rich", "transformers", "typer"):
    sys.modules[name] = None
parts = "cli_args float memory_management model_management model_patcher model_sampling ops patcher_extension"
for name in [*parts.split(), "quant_ops", "sd", "utils"]:
    sys.modules[f"comfy.{name}"] = getattr(sys.modules.setdefault("comfy", MagicMock()), name)
sys.modules["folder_paths"] = MagicMock()
sys.modules["comfy"].ops.manual_cast = type("manual_cast", (), {"Linear": object})
sys.meta_path[:] = [finder for finder in sys.meta_path if "Redirecting" not in type(finder).__name__]  # pip install -e

print(*importlib.import_module("bitfold-comfyui").NODE_CLASS_MAPPINGS)
import bitfold, torch
assert bitfold.pack(torch.ones(64, 64).bfloat16()).unpack().sum() == 4096
print(bitfold.__file__, bitfold._core.abi.library_path(), sep="\\n")
"""


def test_the_manifest_has_the_packages_version_and_replaces_nothing_of_the_users():
    project = tomllib.loads((ROOT / "comfyui/pyproject.toml").read_text())["project"]
    assert project["version"] == bitfold.__version__
    needs = ["platformdirs>=4.0", "xxhash>=3.4"]
    assert project["dependencies"] == (ROOT / "comfyui/requirements.txt").read_text().split() == needs


@pytest.mark.slow
def test_the_archive_runs_on_its_own_package_and_library(tmp_path, monkeypatch):
    pytest.importorskip("comfy_kitchen")
    wheel = tmp_path / "bitfold-1.2.3-py3-none-linux_x86_64.whl"
    with ZipFile(wheel, "w") as made:
        for file in (ROOT / "src").rglob("*.py"):
            made.write(file, file.relative_to(ROOT / "src"))
        made.write(abi.library_path(), f"bitfold/lib/{abi.library_path().name}")
        made.writestr("bitfold-1.2.3.dist-info/METADATA", "")
    subprocess.run([sys.executable, ROOT / "packaging/comfyui_archive.py", wheel, tmp_path], check=True)
    with ZipFile(tmp_path / "bitfold-comfyui-1.2.3-linux_x86_64.zip") as archive:
        archive.extractall(tmp_path)
    bundled = tmp_path / "bitfold-comfyui/bundled"
    assert [path.name for path in bundled.iterdir()] == ["bitfold"]
    monkeypatch.delenv("BITFOLD_LIBRARY", raising=False)
    nodes, *places = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, text=True).splitlines()
    assert "BitfoldLoadDiffusionModel" in nodes.split()
    assert [place.startswith(str(bundled)) for place in places] == [True, True]
