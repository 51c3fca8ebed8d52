"""Random histories of saves and pushes, played on a bf16 model's folder and on its packed twin's."""

import random
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import bitfold
from bitfold.checkpoint.selection import is_usual
from bitfold.nn import summarize
from released.make import digests
from support.hub import mock_hub
from support.torch_helpers import tiny_model

KINDS = ("plain", "packed")
STRAYS = [".env", "train.jsonl", "notes.md", "checkpoint-1/optimizer.pt", "old.safetensors", "tokenizer.json"]
load = AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Three sets of weights, each as a plain model and as a packed one."""
    found = []
    for seed in range(3):
        model = tiny_model(num_hidden_layers=1, tie_word_embeddings=True)
        with torch.no_grad():
            for weight in model.parameters():
                weight.mul_(1 + seed / 4)
        model.save_pretrained(folder := tmp_path_factory.mktemp("source"))
        found.append({"plain": load(folder), "packed": load(folder, quantization_config=bitfold.BitfoldConfig())})
    return found


def weights_in(name, **options):
    try:
        return digests(load(name, **options).state_dict())
    except OSError:  # as which Bitfold's errors about files count too
        return None


def side_files(hub, kind):
    return {name for name in hub.models.get(f"owner/{kind}", ()) if not is_usual(name)}


class History:
    """`newest` has the weights that were last written to each place and variant."""

    def __init__(self, seed, models, root):
        self.choose, self.models, self.root, self.newest = random.Random(seed), models, root, {}

    def twins(self):
        twins = self.choose.choice(self.models)
        return twins, digests(twins["plain"].state_dict()), self.choose.choice(["50GB", "300kB", "100kB"])

    def save(self):
        (twins, weights, size), variant = self.twins(), self.choose.choice([None, None, "tuned"])
        pushes = self.choose.random() < 0.4
        for kind in KINDS:
            push = {"push_to_hub": True, "repo_id": f"owner/{kind}"} if pushes else {}
            twins[kind].save_pretrained(self.root / kind, variant=variant, max_shard_size=size, **push)
        self.newest |= {(place, variant): weights for place in ("folder", "hub")[: 1 + pushes]}

    def save_bf16(self):
        """As one file, which transformers prefers to whatever else it leaves in the folder."""
        (twins, weights, _), variant = self.twins(), self.choose.choice([None, "tuned"])
        for kind in KINDS:
            twins["plain"].save_pretrained(self.root / kind, variant=variant)
        self.newest["folder", variant] = weights

    def push(self):
        twins, self.newest["hub", None], size = self.twins()
        for kind in KINDS:
            twins[kind].push_to_hub(f"owner/{kind}", max_shard_size=size)

    def save_config(self):
        twins, plain = self.twins()[0], self.choose.random() < 0.5
        for kind in KINDS:
            twins["plain" if plain else kind].config.save_pretrained(self.root / kind)

    def stray(self):
        name = self.choose.choice(STRAYS)
        for kind in KINDS:
            (path := self.root / kind / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text("{}")


def shadowed(names, variant):
    """transformers leaves an older single file in charge of newer shards. A packed save removes it."""
    tag = f".{variant}" if variant else ""
    return {f"model{tag}.safetensors", f"model.safetensors.index{tag}.json"} <= {*names}


def lost_its_shards(folder, variant):
    """transformers' save of the default weights removes a variant's shards, and leaves their index."""
    return (folder / f"model.safetensors.index.{variant}.json").exists() and not any(folder.glob(f"model.{variant}-*"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 16))])
def test_twins_load_the_same_weights_and_push_the_same_side_files(models, tmp_path, monkeypatch, seed):
    history = History(seed, models, tmp_path)
    steps = [history.save, history.save, history.save_bf16, history.push, history.save_config, history.stray]
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        for step in [history.save, *history.choose.choices(steps, k=6)]:
            step()
            assert side_files(hub, "packed") == side_files(hub, "plain")
            place = history.choose.choice(sorted({place for place, _ in history.newest}))
            variant, lenient = history.choose.choice([None, None, "tuned"]), history.choose.random() < 0.5
            plain, packed = (f"owner/{kind}" if place == "hub" else str(tmp_path / kind) for kind in KINDS)
            newest, options = history.newest.get((place, variant)), {"variant": variant}
            if newest is None and variant is None:  # a folder's only weights are its model, whatever their name
                continue
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
            found = weights_in(packed, ignore_mismatched_sizes=lenient, **options)
            if place == "folder" and lost_its_shards(tmp_path / "plain", variant):
                assert found in (None, newest)
                continue
            assert found == newest
            names = hub.models[plain] if place == "hub" else [path.name for path in (tmp_path / "plain").iterdir()]
            assert shadowed(names, variant) or weights_in(plain, **options) == newest
            if newest:
                model = bitfold.from_pretrained(packed, "cpu", **options)
                assert digests(model.state_dict()) == newest and summarize(model).share_packed > 0.9
