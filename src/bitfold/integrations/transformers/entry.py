"""Routes transformers' own `from_pretrained`, as soon as it exists."""

from typing import Any

from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from bitfold.integrations.pretrained import routing


def _load(*args: Any) -> Any:
    from bitfold.integrations.transformers.loading import load_for_host

    return load_for_host(*args)


routing.route(PreTrainedModel, AUTO_QUANTIZER_MAPPING, _load)
