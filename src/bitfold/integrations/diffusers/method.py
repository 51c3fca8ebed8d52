"""Registers Bitfold as a quantization method of diffusers.

This is imported while diffusers itself is, so the rest of Bitfold waits until a model is loaded.
"""

from contextvars import ContextVar
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers import DiffusersQuantizer, auto

from bitfold._pickles import stable
from bitfold.config import METHOD, BitfoldConfig
from bitfold.errors import ArgumentError
from bitfold.integrations.pretrained.routing import Marked

# diffusers makes its quantizer from a folder's config, and not the caller's, so a load reaches it this way.
# It is False while plain files load under a config that has the mark.
current_load: ContextVar[Any] = ContextVar("current_load", default=None)


def with_mark(config: Any, on: bool) -> FrozenDict:
    settings = {key: value for key, value in config.items() if key != "quantization_config"}
    return FrozenDict(settings | ({"quantization_config": {"quant_method": METHOD}} if on else {}))


@stable
class DiffusersModelQuantizer(DiffusersQuantizer):
    """Fills the model that diffusers has built, and leaves it no tensor to load. A single file is packed afterwards."""

    is_serializable = is_trainable = is_compileable = use_keep_in_fp32_modules = True

    stored: Any = None  # what a save is to write

    def validate_environment(self, **settings: Any) -> None:
        if "torch_dtype" in settings and current_load.get() is None:  # only from_pretrained gives it
            raise Marked

    def update_torch_dtype(self, torch_dtype: Any) -> Any:
        if current_load.get() is None and torch_dtype != torch.bfloat16:
            raise ArgumentError("diffusers casts a single file to one type, and Bitfold needs dtype=torch.bfloat16.")
        return torch_dtype

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        if load := current_load.get():
            load.take_files(checkpoint_files)
        return loaded_keys

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Casts a single file's fp8 tensors, as diffusers does unless it has a quantizer."""
        from bitfold.checkpoint.model import refuse_scales

        if current_load.get():
            return {}
        if narrow := [name for name, each in state_dict.items() if getattr(each, "dtype", None) == torch.float8_e4m3fn]:
            refuse_scales("The checkpoint", state_dict)
            state_dict.update({name: state_dict[name].bfloat16() for name in narrow})
        return state_dict

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        del model.is_quantized, model.quantization_method
        model._internal_dict = with_mark(model.config, False)
        if load := current_load.get():
            load.fill(model)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        from bitfold.nn.packer import compress

        if current_load.get() is None:
            compress(model, config=self.quantization_config.saving_packed())

    def get_state_dict_and_metadata(self, state_dict: dict[str, Any], **_: Any) -> Any:
        return self.stored or (state_dict, {})

    def dequantize(self, model: Any) -> Any:
        from bitfold.integrations.pretrained.members import dequantize

        dequantize(model)
        model._internal_dict = with_mark(model.config, False)
        return model


auto.AUTO_QUANTIZER_MAPPING[METHOD] = DiffusersModelQuantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = BitfoldConfig
