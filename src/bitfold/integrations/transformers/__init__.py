"""transformers models, packed as they load."""

from torch import nn


def after_compress(root: nn.Module) -> None:
    """Called by `bitfold.compress`, to give the transformers models in `root` what `from_pretrained` would."""
