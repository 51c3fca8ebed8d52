"""A checkpoint's configs, tokenizer and model class, as transformers objects."""

from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

from bitfold.checkpoint import Checkpoint, CheckpointError, guard
from bitfold.errors import BitfoldError
from bitfold.text import cause_of

_TASKS = ("ModelForCausalLM", "ModelForSeq2SeqLM", "ModelForImageTextToText", "Model")


def read_config(checkpoint: Checkpoint, remote: dict[str, Any] | None, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The config with the user's overrides, and the arguments that were not overrides.

    `remote` holds the Hub's arguments if the model's own code may be run.
    """
    if (settings := checkpoint.config) is None:
        remedy = "Add one, or for a diffusers checkpoint give its model_class"
        raise CheckpointError(f"{checkpoint.name} has no config.json, which says what model to build. {remedy}.")
    checkpoint.require_unquantised()
    trusted = remote is not None and "AutoConfig" in settings.get("auto_map", {})
    if not trusted and str(kind := settings.get("model_type")) not in transformers.CONFIG_MAPPING:
        remedy = "Pass trust_remote_code=True to run its code" if "auto_map" in settings else "Upgrade transformers"
        raise CheckpointError(f"transformers does not know the model type {kind!r} of {checkpoint.name}. {remedy}.")
    with checkpoint.readable_folder() as folder:
        try:
            config, unused = AutoConfig.from_pretrained(
                folder, trust_remote_code=trusted, return_unused_kwargs=True, **kwargs
            )
        except Exception as error:  # each config class raises its own kinds
            raise CheckpointError(f"The config.json of {checkpoint.name} is not valid: {error}") from error
    guard.put(config, False)
    unused.pop("name_or_path", None)
    return config, unused


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    remedy = "Put the model's tokenizer files beside its weights."
    # Without any file transformers would make up a tokenizer that knows no words.
    if not any(word in name for name in checkpoint.files for word in ("token", "vocab", "piece", "tekken")):
        raise CheckpointError(f"{checkpoint.name} has no tokenizer. {remedy}")
    try:
        with checkpoint.readable_folder() as folder:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except BitfoldError:
        raise
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise CheckpointError(f"Cannot load the tokenizer of {checkpoint.name}: {cause_of(error)}. {remedy}") from error
    if len(tokenizer) <= len(set(tokenizer.all_special_ids) | set(tokenizer.added_tokens_decoder)):
        raise CheckpointError(f"The tokenizer of {checkpoint.name} has no vocabulary. {remedy}")
    return tokenizer


def _class_for(task: str, config: Any) -> Any:
    mapping = getattr(transformers, f"Auto{task}")._model_mapping
    found = mapping.get(type(config), None)
    return found[0] if isinstance(found, tuple | list) else found


def model_class(checkpoint: Checkpoint, config: Any, remote: dict[str, Any] | None, task: str | None = None) -> Any:
    """The class for a `task`, or that which wrote the checkpoint, or else the likeliest one for its config."""
    if task and (found := _class_for(task, config)):
        return found
    own = getattr(config, "auto_map", None) or {}
    named = [auto for auto, path in own.items() if str(path).rpartition(".")[2] in (config.architectures or ())]
    for auto in [*named, *(f"Auto{task}" for task in _TASKS)] if remote is not None else ():
        if auto in own:
            found = get_class_from_dynamic_module(own[auto], checkpoint.folder, **remote or {})
            found.register_for_auto_class(auto)  # so that a save takes its code along
            return add_generation_mixin_to_remote_model(found)
    for name in config.architectures or ():
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, PreTrainedModel):
            return found
    for task in _TASKS:
        if found := _class_for(task, config):
            return found
    raise CheckpointError(f"transformers has no model class for {checkpoint.name}. Name one in its `architectures`.")
