"""What a packed model needs of transformers beyond its quantizer interface."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn
from transformers.modeling_utils import PreTrainedModel

from bitfold import _hosts
from bitfold._core import abi
from bitfold._core.tensor.packed import PackedTensor
from bitfold.config import BitfoldConfig
from bitfold.integrations import patching


def _save(own: Callable[..., Any], model: Any, options: dict[str, Any]) -> Any:
    from bitfold.integrations.transformers.saving import save_as_host

    return save_as_host(own, model, options)


def _accelerate(root: nn.Module, config: BitfoldConfig) -> None:
    """Adapts `generate` on the outermost transformers models in `root`."""
    if not isinstance(root, PreTrainedModel):
        for child in root.children():
            _accelerate(child, config)
    elif config.fast_generate:
        from bitfold.integrations.transformers.generation import accelerate_generate

        accelerate_generate(root)


def _repacking_the_head(resize: Callable[..., Any]) -> Callable[..., Any]:
    """The embedding is resized in place, which keeps it packed, but a head that is not tied is made anew."""

    @wraps(resize)
    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        old = getattr(self.get_output_embeddings(), "weight", None)
        embedding = resize(self, *args, **kwargs)
        if isinstance(old, PackedTensor) and not isinstance(
            (head := self.get_output_embeddings()).weight, PackedTensor
        ):
            from bitfold.nn.packing import compress

            compress(head, layout=abi.LAYOUT_NAMES[old._store.layout], exact=old.exact)
            head.weight.requires_grad_(old.requires_grad)
        return embedding

    return resize_token_embeddings


PreTrainedModel.resize_token_embeddings = _repacking_the_head(PreTrainedModel.resize_token_embeddings)  # type: ignore[method-assign]
patching.patch(PreTrainedModel, _save)
patching.add_card_before(PreTrainedModel, "_upload_modified_files")
_hosts.after_compress.append(_accelerate)
