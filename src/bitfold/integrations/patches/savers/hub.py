"""huggingface_hub pickles a state dict as it is, and would size its shards by the packs."""

import sys

from huggingface_hub import serialization

from bitfold.integrations.patches.savers import unpacking

_save = unpacking(serialization.save_torch_state_dict)
for _module in (serialization, sys.modules[_save.__module__]):  # `save_torch_model` finds it in the second
    vars(_module)["save_torch_state_dict"] = _save
