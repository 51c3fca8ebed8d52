"""Plugs into diffusers' base model class, as soon as it exists."""

from diffusers.models.modeling_utils import ModelMixin
from diffusers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from diffusers.utils import PushToHubMixin

from bitfold.integrations.pretrained.routing import route

route("diffusers", ModelMixin, AUTO_QUANTIZER_MAPPING, PushToHubMixin, "_upload_folder")
