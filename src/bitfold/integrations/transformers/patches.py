"""What a packed model needs of transformers once it is loaded."""

from functools import partial
from typing import Any

from transformers.modeling_utils import PreTrainedModel

from bitfold import _hosts
from bitfold._core.tensor.packed import PackedTensor
from bitfold._pickles import stable
from bitfold.config import BitfoldConfig
from bitfold.integrations.pretrained import members, pushing, saving


def _save(*args: Any) -> Any:
    from bitfold.integrations.transformers.saving import save_for_host

    return save_for_host(*args)


@stable
def resized_head(model: members.Weak, old: Any, *args: Any, **kwargs: Any) -> Any:
    """An embedding is resized in place, which keeps it packed, but a head is made anew."""
    from bitfold.nn.packing import compress

    owner: Any = model()
    head = type(owner)._get_resized_lm_head(owner, old, *args, **kwargs)
    if isinstance(old.weight, PackedTensor) and head is not old:
        compress(head, layout=old.weight.pack_layout.replace("plain", "auto"), exact=old.weight.exact)
    return head


def _adapt(root: Any, config: BitfoldConfig, outermost: bool = True) -> None:
    """Makes quantized models of the transformers models in `root`."""
    from bitfold.checkpoint import guard
    from bitfold.integrations.transformers.generation import accelerate_generate
    from bitfold.integrations.transformers.method import TransformersQuantizer

    if is_model := isinstance(root, PreTrainedModel):
        if members.has_packs(root):
            members.attach(root, TransformersQuantizer(config), config.save_packed if outermost else None)
            root._get_resized_lm_head = partial(resized_head, members.Weak(root))
            if outermost and config.save_packed:  # so that saving the config alone keeps a folder's guards
                guard.put(root.config, True)
        if outermost and config.fast_generate:
            accelerate_generate(root)
    for child in root.children():
        _adapt(child, config, outermost and not is_model)


saving.route(PreTrainedModel, _save)
pushing.route(PreTrainedModel, "_upload_modified_files")
_hosts.after_compress.append(_adapt)
