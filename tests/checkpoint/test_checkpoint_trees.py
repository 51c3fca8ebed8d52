"""Random folder trees through `pack` then `unpack`: every file comes back, or was said to be left out."""

import json
import os
import random

import pytest
import torch
from safetensors.torch import save_file

from bitfold.checkpoint import threads
from support.checkpoints import cli, contents, matrix

STEMS = ["notes", "模型\u3000说明", "a b", "e\u0301\u200d", "[v1]", "LICENSE", "tokenizer", ".hidden", "x" * 200]
STEMS += ["back\\slash", "new\nline", os.fsdecode(b"latin\xe9"), "config.source", "README", "README.source", "a.index"]
ENDINGS = [".json", ".md", ".txt", ".py", ".jinja", ".png", ".onnx", ".gguf", ""]
FOLDERS = ["onnx", "additional_chat_templates", "1_Pooling", "tokenizer", ".cache", "données", "a.json"]
SHAPES = [(64, 256), (33, 100), (2, 16, 64), (32, 16, 3, 3), (7,), (), (0, 8), (1, 300), (3, 3)]


def random_tensor(choose):
    value = matrix(*choose.choice(SHAPES), seed=choose.randrange(100))
    noise = torch.randint(-(2**15), 2**15, value.shape, generator=torch.Generator().manual_seed(0)).short()
    return choose.choice([value, value, value * 0, value.float(), value > 0, noise.view(torch.bfloat16)])


def write_weights(folder, choose):
    folder.mkdir(parents=True, exist_ok=True)
    stem = choose.choice(["model", "diffusion_pytorch_model"])
    names = choose.choice([[f"{stem}.safetensors"], ["é\u00a01.safetensors", "shards/2.safetensors", "3.safetensors"]])
    places = {}
    for number, name in enumerate(names):
        weights = {f"{number}.{index}": random_tensor(choose) for index in range(choose.randrange(5))}
        weights[f"{number}.ü"] = matrix(64, 256)
        (folder / name).parent.mkdir(exist_ok=True)
        save_file(weights | {"everywhere": matrix(4, seed=number)}, folder / name, choose.choice([None, {"é": "\n"}]))
        places |= dict.fromkeys([*weights, "everywhere"], name)
    if names[1:]:
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    if choose.random() < 0.8:
        (folder / "config.json").write_text('{"é":\r\n1}', choose.choice(["utf-8", "utf-8-sig", "utf-16"]))
    return [folder / name for name in names]


def scatter(folder, choose, outside):
    folders = [folder, *sorted(path for path in folder.rglob("*") if path.is_dir())]
    for number in range(choose.randrange(25)):
        parent = choose.choice(folders)
        is_folder = choose.random() < 0.3
        path = parent / (choose.choice(FOLDERS) if is_folder else choose.choice(STEMS) + choose.choice(ENDINGS))
        if os.path.lexists(path):
            continue
        if is_folder:
            path.mkdir()
            folders.append(path)
        elif choose.random() < 0.2:
            (outside / str(number)).write_bytes(choose.randbytes(9))
            path.symlink_to(outside / str(number))
        else:
            path.write_bytes(choose.randbytes(choose.randrange(50)))


def write_tree(root, choose):
    """Returns the weight files."""
    kind = choose.choice(["model", "model", "pipeline", "sentence"])
    parts = {"model": [""], "pipeline": ["transformer", "vae"], "sentence": ["", "2_Dense"]}[kind]
    weights = [path for part in parts for path in write_weights(root / part, choose)]
    if kind != "model":
        index = (
            dict.fromkeys([*parts, "tokenizer"], ["library", "Class"])
            if kind == "pipeline"
            else [{"path": p} for p in parts]
        )
        (root / ("model_index.json" if kind == "pipeline" else "modules.json")).write_text(json.dumps(index))
        (root / "tokenizer").mkdir()
    scatter(root, choose, root.parent)
    return weights


def is_listed(name, report):
    listed = report["left_out"] + report["hidden"]
    return any(name == entry or (entry.endswith("/") and name.startswith(entry)) for entry in listed)


@pytest.mark.parametrize("seed", [*range(40), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(40, 200))])
def test_nothing_is_lost_in_silence(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(threads, "_LEAST_SHARE_BYTES", 1000)
    choose, source, packed = random.Random(seed), tmp_path / "source", tmp_path / "packed"
    weights = {path.relative_to(source).as_posix() for path in write_tree(source, choose)}
    before = contents(source)
    report = cli("pack", source, packed, "--layout", choose.choice(["compact", "fast"]), "--json").json()
    kept = {name: data for name, data in before.items() if not is_listed(name, report)}
    assert contents(source) == before and weights <= kept.keys()
    assert cli("verify", packed, "--against", source, "--json").json()["warnings"] == []
    report = cli("unpack", packed, tmp_path / "back", "--json").json()
    assert contents(tmp_path / "back") == kept and report["warnings"] + report["left_out"] + report["hidden"] == []

    # Whatever then happens to the other files, the weights come back and each difference is told.
    for name in sorted(contents(packed).keys() - weights):
        if not name.endswith("bitfold.json") and choose.random() < 0.3:
            (packed / name).unlink()
            choose.choice([lambda path: None, os.mkdir, os.mkfifo, lambda path: path.write_text("{,")])(packed / name)
    (packed / "added.bin").write_text("mine")
    report = cli("unpack", packed, tmp_path / "again", "--json").json()
    again = contents(tmp_path / "again")
    assert is_listed("added.bin", report) and again.keys() <= kept.keys()
    for name, data in kept.items():
        told = name not in weights and any(name.rpartition("/")[2] in warning for warning in report["warnings"])
        assert again.get(name) == data or told, name
