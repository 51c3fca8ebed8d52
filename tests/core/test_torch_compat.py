"""`torch_compat.py` holds or lists every private torch name in the source."""

import re

import torch

from bitfold._core import torch_compat
from support.c_header import ROOT

LISTED = set(re.findall(r"`(_\w+)`", torch_compat.__doc__))
MEMBERS = {*dir(torch.nn.Module()), "_orig_mod"}
# A private name in one of torch's namespaces, or imported from one.
QUALIFIED = re.compile(
    r"\b(?<!bitfold\.)(?:torch|aten|nn|Tensor)(?:\.\w+)*?\.(_[a-zA-Z]\w*)|from torch\S* import .*?\b(_[a-zA-Z]\w*)"
)


def private_names(source):
    members = MEMBERS.intersection(re.findall(r"(?:\.|\"|    def )(_[a-zA-Z]\w*)", source))
    return members | {qualified or imported for qualified, imported in QUALIFIED.findall(source)}


def test_the_search_finds_each_way_to_use_one():
    source = 'from torch.nn import _x\ntorch.cuda._y(m._modules, getattr(m, "_orig_mod"), own._z, torch.__version__)'
    assert private_names(source) == {"_x", "_y", "_modules", "_orig_mod"}


def test_no_other_file_uses_a_name_that_is_not_listed():
    sources = {file: file.read_text("utf-8") for file in (ROOT / "src").rglob("*.py") if file.stem != "torch_compat"}
    unlisted = {str(file): names for file, source in sources.items() if (names := private_names(source) - LISTED)}
    assert not unlisted
    assert not [name for name in LISTED if not any(name in source for source in sources.values())]
