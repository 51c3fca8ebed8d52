"""The only module of Bitfold's that a new pickle names, so that the code behind each name is free to move.

To let pickles hold a class or function, mark it `@stable` and list its module in `HOMES`. To rename or delete one,
give its old name a row in `released.NAMES`. Imports no torch.
"""

from importlib import import_module
from typing import Any, TypeVar

T = TypeVar("T")

HOMES = {
    "rebuild_store": "_core.tensor.store",
    "rebuild_tensor": "_core.tensor.packed",
    "PackedLinear": "nn.linear",
    "MergedGemmHook": "nn.linear",
    "rebuild_module": "nn.mixins",
    "call_depth_mixin": "nn.mixed_precision",
    "cast_mixin": "nn.mixed_precision",
    "running_stats_mixin": "nn.mixed_precision",
    "experts_mixin": "integrations.modules.experts",
    "unpack_adapter_weights": "integrations.modules.peft",
    "Origin": "integrations.pretrained.origin",
    "wrap_stored_packs": "integrations.pretrained.origin",
    "Weak": "integrations.pretrained.members",
    "memory_footprint": "integrations.pretrained.members",
    "TransformersQuantizer": "integrations.transformers.method",
    "resized_head": "integrations.transformers.members",
    "Frozen": "integrations.pretrained.training",
    "DiffusersModelQuantizer": "integrations.diffusers.method",
    "enable_checkpointing": "integrations.diffusers.members",
    "skip_input_gradients": "integrations.diffusers.members",
    "compile_repeated_blocks": "integrations.diffusers.members",
    "cast_input": "integrations.diffusers.members",
    "BitfoldConfig": "config",
    "generate_mixin": "integrations.transformers.generation",
    "PackedCache": "integrations.transformers.cache",
    "PagedLayer": "integrations.transformers.cache_layers",
    "Loan": "runtime.write_check",
    "Pages": "runtime.kv_pages",
    "empty_mixin": "_pickles.retired",
    "empty_hook": "_pickles.retired",
    "enter_call_hook": "_pickles.retired",
    "leave_call_hook": "_pickles.retired",
}


def stable(target: T) -> T:
    """Makes pickles name `target` here, and not where it is defined."""
    target.__module__ = __name__
    return target


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"Bitfold has no {name!r}. If a pickle names it, a later release wrote that: upgrade.")
    return getattr(import_module(f"bitfold.{HOMES[name]}"), name)
