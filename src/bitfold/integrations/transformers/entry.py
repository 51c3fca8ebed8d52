"""Plugs into transformers' base model class, as soon as it exists."""

from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from bitfold.integrations.pretrained.routing import route

route("transformers", PreTrainedModel, AUTO_QUANTIZER_MAPPING, PreTrainedModel, "_upload_modified_files")
