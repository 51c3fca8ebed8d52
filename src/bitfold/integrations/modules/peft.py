"""PEFT's adapters. Their files must open without Bitfold, so no pack may get into one."""

from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from bitfold._pickles import stable
from bitfold.nn import extensions
from bitfold.tensor import PackedTensor


def has_adapters(model: nn.Module) -> bool:
    return any(hasattr(module, "base_layer") or hasattr(module, "original_module") for module in model.modules())


@stable
def unpack_adapter_weights(root: Any, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """An adapter may carry the embedding, the head and copies of other layers. A view of a pack is saved as bf16."""
    if not (hasattr(root, "peft_config") or prefix.startswith("base_model.")):
        return
    carried, copies = set(), {"modules_to_save", *getattr(root, "peft_config", ())}  # copies bear the adapter's name
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            carried |= {weight.data_ptr() for weight in getattr(root, getter)().parameters()}
    for name, value in state.items():
        detached = isinstance(value, PackedTensor) and not isinstance(value, nn.Parameter)
        if detached and (copies.intersection(name.split(".")) or value.data_ptr() in carried):
            state[name] = value.view_as(value)


def _watch_state_dict(root: nn.Module) -> None:
    if unpack_adapter_weights not in root._state_dict_hooks.values():
        root.register_state_dict_post_hook(unpack_adapter_weights)


extensions.model_hooks.append(_watch_state_dict)
extensions.adapter_words.extend(("lora_", "modules_to_save"))
extensions.wrappers["peft.tuners.lora.layer"] = "base_layer"
extensions.trusted_packages.add("peft")
