"""New pickles name only `bitfold._pickles`, and every name that an old one can hold is found."""

import io
import pickletools
import zipfile

import pytest
import torch

import bitfold
from bitfold import _pickles
from bitfold._pickles import released
from released.make import HERE, PROMPT, find, states
from support.tiny_decoders import decoder


def modules_named_by(value):
    torch.save(value, file := io.BytesIO())
    archive = zipfile.ZipFile(file)
    data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    modules = {argument.split()[0] for op, argument, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    return {module for module in modules if module.startswith("bitfold")}


@pytest.mark.parametrize("name", _pickles.HOMES)
def test_a_stable_name_is_the_one_that_pickles_write(name):
    found = getattr(_pickles, name)
    assert (found.__module__, found.__qualname__) == ("bitfold._pickles", name)


@pytest.mark.parametrize("path", released.NAMES)
def test_an_old_name_is_found(path):
    if "diffusers" in path:
        pytest.importorskip("diffusers")
    assert find(*path.rsplit(".", 1)) is getattr(_pickles, released.NAMES[path])


@pytest.mark.parametrize("how", ["compress", "bitfold", "transformers"])
def test_a_new_model_names_only_the_stable_module(how, tmp_path):
    model = decoder("experts")
    model.model.norm.float()
    model.save_pretrained(tmp_path)
    if how == "compress":
        model = bitfold.compress(model.bfloat16())
    elif how == "bitfold":
        model = bitfold.from_pretrained(tmp_path, "cpu")
    else:
        model = type(model).from_pretrained(tmp_path, quantization_config=bitfold.BitfoldConfig())
    cache = bitfold.PackedCache(model.config)
    with torch.no_grad():
        model(PROMPT)
        cache.update(*states(0), 0)
    for value in (model, model.state_dict(), cache):
        assert modules_named_by(value) == {"bitfold._pickles"}


@pytest.mark.parametrize("file", ["module.pt", "cache.pt"])
@pytest.mark.parametrize("release", ["560baa9", "08f51e1"])
def test_an_old_pickle_is_written_again_with_stable_names(release, file):
    assert modules_named_by(torch.load(HERE / release / file, weights_only=False)) == {"bitfold._pickles"}
