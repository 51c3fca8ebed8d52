"""Routes diffusers' own `from_pretrained`, as soon as it exists."""

from typing import Any

from diffusers.models.modeling_utils import ModelMixin
from diffusers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from bitfold.integrations.pretrained import routing


def _load(*args: Any) -> Any:
    from bitfold.integrations.diffusers.models import load_for_host

    return load_for_host(*args)


routing.route(ModelMixin, AUTO_QUANTIZER_MAPPING, _load)
