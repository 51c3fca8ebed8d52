"""PEFT adapters in place of a model's name: in a folder of their own, or beside the weights."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pickle import UnpicklingError
from typing import Any

from safetensors import SafetensorError

from bitfold.checkpoint import Checkpoint, CheckpointError, resolve
from bitfold.checkpoint.files import read_json
from bitfold.checkpoint.finding import locate
from bitfold.checkpoint.guard import CONFIG
from bitfold.checkpoint.selection import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from bitfold.errors import LibraryError
from bitfold.text import cause_of

# The tasks whose head is in the adapter, and not in the base model.
_TASKS = {
    "SEQ_CLS": "ModelForSequenceClassification",
    "TOKEN_CLS": "ModelForTokenClassification",
    "QUESTION_ANS": "ModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "Model",
}


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: str  # on this machine
    base: str | None  # None: the weights lie beside it
    task: str | None
    whole_layers: list[str]  # patterns of the layers that it replaces

    def apply(self, model: Any, adapter_name: str = "default") -> None:
        import peft

        try:
            stored = peft.load_peft_weights(self.folder, device="cpu")
            weights = {name.removeprefix("base_model.model."): value for name, value in stored.items()}
            _fit_vocabulary(model, weights)
            safe = os.path.exists(os.path.join(self.folder, ADAPTER_WEIGHTS[0]))
            lacking = set(model.load_adapter(self.folder, adapter_name, use_safetensors=safe).missing_keys)
            if lacking:  # transformers leaves out DoRA's magnitudes, and in earlier releases whole layers
                lacking &= set(peft.set_peft_model_state_dict(model, weights, adapter_name).missing_keys)
        except (KeyError, OSError, RuntimeError, ValueError, SafetensorError, UnpicklingError) as error:
            raise CheckpointError(
                f"Cannot apply the adapter {self.name} to {model.name_or_path}: {cause_of(error)}. If its files are "
                "sound and belong to this base, load the base and give the adapter to peft.PeftModel.from_pretrained."
            ) from error
        tensors = model.state_dict(keep_vars=True)
        loaded = {id(value) for name, value in tensors.items() if name not in lacking}  # a tied one, by any name
        if lacking := {name for name in lacking if id(tensors.get(name)) not in loaded}:
            raise CheckpointError(f"The adapter {self.name} lacks the tensor {min(lacking)}. Fetch it again.")


def _fit_vocabulary(model: Any, weights: dict[str, Any]) -> None:
    """An adapter that was trained with added tokens brings the whole embedding."""
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        return
    for path, module in model.named_modules(remove_duplicate=False):
        for inner in ("", ".base_layer", ".token_adapter.base_layer") if module is embedding else ():
            if (table := weights.get(f"{path}{inner}.weight")) is not None and len(table) != len(embedding.weight):
                model.resize_token_embeddings(len(table), mean_resizing=False)
                return


def find(name: str | os.PathLike[str], **where: Any) -> Adapter | None:
    folder, file = locate(name, **where)
    if file not in (None, ADAPTER_CONFIG, *ADAPTER_WEIGHTS) or not folder.has(ADAPTER_CONFIG):
        return None
    settings = read_json(folder.path(ADAPTER_CONFIG))
    if not find_spec("peft"):
        raise LibraryError(f"{folder.label} has a PEFT adapter, and peft is not installed. Run `pip install peft`.")
    if not (weights := next(filter(folder.has, ADAPTER_WEIGHTS), None)):
        raise CheckpointError(f"{folder.label} has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS[0]}. Fetch it again.")
    folder.fetch([weights])
    beside = folder.has(CONFIG) and any(".safetensors" in each and each != weights for each in folder.listing())
    base = None if beside else settings.get("base_model_name_or_path")
    if not beside and not (base and isinstance(base, str)):
        raise CheckpointError(
            f"{folder.label} is a PEFT adapter that names no base model. "
            "Load the base model, and give the adapter to peft.PeftModel.from_pretrained."
        )
    layers = [f"*{layer}.*" for layer in settings.get("modules_to_save") or ()]
    return Adapter(folder.label, str(folder.root), base, _TASKS.get(str(settings.get("task_type"))), layers)


def find_base(name: Any, where: dict[str, Any]) -> tuple[Adapter | None, Any, dict[str, Any]]:
    """Any adapter, and the name and location of the weights: its base's, unless they lie beside it."""
    if (adapter := find(name, **where)) and adapter.base:
        return adapter, adapter.base, where | {"revision": None, "subfolder": None}
    return adapter, name, where


def resolve_base(name: Any, where: dict[str, Any], **options: Any) -> tuple[Adapter | None, Checkpoint]:
    adapter, weights, where = find_base(name, where)
    try:
        return adapter, resolve(weights, **where, **options)
    except CheckpointError as error:
        if weights is name:
            raise
        raise CheckpointError(f"Cannot open the base model of the adapter {name}: {error}") from error
