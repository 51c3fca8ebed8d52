"""The node pack's manifest and archive."""

import json
import runpy
import subprocess
import sys
import tomllib
from types import SimpleNamespace
from unittest.mock import MagicMock
from zipfile import ZipFile

import pytest
from PIL import Image

import bitfold
from bitfold._core import abi
from bitfold.integrations.comfyui import version
from support.c_header import ROOT

# Stands in for ComfyUI, and for a machine that has nothing of Bitfold's needs beyond those that the pack may count on.
PROGRAM = """
import importlib, sys
from unittest.mock import MagicMock

for name in ("accelerate", "huggingface_hub", "matplotlib", "platformdirs", "rich", "transformers", "typer"):
    sys.modules[name] = None
parts = "cli_args float memory_management model_management model_patcher model_sampling ops patcher_extension"
for name in [*parts.split(), "quant_ops", "sd", "utils"]:
    sys.modules[f"comfy.{name}"] = getattr(sys.modules.setdefault("comfy", MagicMock()), name)
sys.modules["folder_paths"] = MagicMock()
sys.modules["comfyui_version"] = MagicMock(__version__="0.33.0")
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


@pytest.mark.parametrize(
    "path", sorted((ROOT / "comfyui/example_workflows").glob("*.json")), ids=lambda path: path.stem
)
def test_a_template_has_a_thumbnail_and_says_where_each_model_comes_from_and_goes(path):
    nodes = json.loads(path.read_text())["nodes"]
    (note,) = [node["widgets_values"][0] for node in nodes if node["type"] == "MarkdownNote"]
    with Image.open(path.with_suffix(".jpg")) as thumbnail:
        assert thumbnail.format == "JPEG" and note.startswith(f"## {path.stem}\n")
    for node in nodes:
        models = node["properties"].get("models", [])
        files = [value for value in node["widgets_values"] if str(value).endswith(".safetensors")]
        assert [model["name"] for model in models] == [model["url"].rpartition("/")[2] for model in models] == files
        assert all("**{directory}**: [{name}]({url})".format(**model) in note for model in models)


def test_the_manifest_and_the_nodes_ask_for_the_same_comfyui(monkeypatch):
    manifest = tomllib.loads((ROOT / "comfyui/pyproject.toml").read_text())
    assert manifest["tool"]["comfy"]["requires-comfyui"] == f">={version.OLDEST}"
    for found in (version.OLDEST, "0.100.1", "1.0.0"):
        monkeypatch.setitem(sys.modules, "comfyui_version", SimpleNamespace(__version__=found))
        assert version.complaint() is None


@pytest.mark.parametrize("found", ["0.4.0", None])
def test_on_an_old_comfyui_the_nodes_say_which_they_need(monkeypatch, found):
    for name in ("comfy", "comfy.sd", "comfy.cli_args", "folder_paths"):  # and none of what the loaders import
        monkeypatch.setitem(sys.modules, name, MagicMock())
    monkeypatch.setitem(sys.modules, "comfyui_version", found and SimpleNamespace(__version__=found))
    nodes = runpy.run_module("bitfold.integrations.comfyui.nodes")
    assert len(nodes["NODE_CLASS_MAPPINGS"]) == 4
    for name, node in nodes["NODE_CLASS_MAPPINGS"].items():
        assert nodes["NODE_DISPLAY_NAME_MAPPINGS"][name].startswith("Needs ComfyUI 0.33.0")
        with pytest.raises(bitfold.BitfoldError, match=f"need ComfyUI 0.33.0 or later, and this is {found or 'older'}"):
            getattr(node(), node.FUNCTION)(**node.INPUT_TYPES()["required"])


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
