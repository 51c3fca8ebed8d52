"""What a packed model needs of diffusers once it is loaded."""

from functools import partial
from typing import Any

from diffusers.models.modeling_utils import ModelMixin
from torch import nn

from bitfold._pickles import stable
from bitfold.checkpoint import Checkpoint
from bitfold.config import BitfoldConfig
from bitfold.integrations.diffusers.method import DiffusersModelQuantizer, with_mark
from bitfold.integrations.pretrained import members
from bitfold.integrations.pretrained.driver import main_dtype
from bitfold.integrations.pretrained.routing import has_packs
from bitfold.nn.graph_sharing import Reference
from bitfold.nn.linear import PackedLinear

_WEIGHTED = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


@stable
def enable_checkpointing(model: members.Weak, **_: Any) -> None:
    model().enable_gradient_checkpointing()  # type: ignore[union-attr]


@stable
def skip_input_gradients() -> None:
    """Only reentrant checkpointing needs them, and diffusers' is not."""


@stable
def compile_repeated_blocks(model: members.Weak, *args: Any, **kwargs: Any) -> None:
    owner: Any = model()
    type(owner).compile_repeated_blocks(owner, *args, **kwargs)
    for block in owner.modules():
        for layer in block.modules() if type(block).__name__ in owner._repeated_blocks else ():
            if isinstance(layer, PackedLinear):
                layer._reference = Reference(layer)


@stable
def cast_input(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0].to(layer.weight.dtype), *args[1:]) if args and layer.weight is not None else args


def take_any_type(model: nn.Module, pipeline: Checkpoint) -> None:
    """Most pipelines hand tensors from part to part uncast, which fails if the parts have different types."""
    for layer in model.modules() if len(set(map(main_dtype, pipeline.components.values()))) > 1 else ():
        if isinstance(layer, _WEIGHTED) or type(layer) in (nn.LayerNorm, nn.GroupNorm):
            layer.register_forward_pre_hook(cast_input)


def adapt(root: nn.Module, config: BitfoldConfig) -> None:
    """Makes quantized models of the diffusers models in `root`."""
    for model in root.modules():
        if isinstance(model, ModelMixin) and has_packs(model):
            members.attach(model, DiffusersModelQuantizer(config), config.save_packed)
            model.compile_repeated_blocks = partial(compile_repeated_blocks, members.Weak(model))
            # PEFT calls these by transformers' names.
            enable = partial(enable_checkpointing, members.Weak(model))
            model.activation_checkpointing_enable = model.gradient_checkpointing_enable = enable
            model.enable_input_require_grads = skip_input_gradients
            if config.save_packed and hasattr(model, "_internal_dict"):
                model._internal_dict = with_mark(model.config, True)
