"""A checkpoint as transformers alone would load it, for `evaluate` to compare with."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from bitfold.checkpoint import Checkpoint
from bitfold.checkpoint.guard import CONFIG
from bitfold.integrations.transformers import adapters, reading
from bitfold.reports.errors import ReportError


@dataclass(frozen=True)
class Baseline:
    checkpoint: Checkpoint

    def config(self) -> Any:
        """A fresh one each time, since loading changes it."""
        return reading.read_config(self.checkpoint, None, {})[0]

    def check(self) -> None:
        self.checkpoint.require_bf16()
        config = self.config()
        kind = reading.model_class(self.checkpoint, config, None)
        if config.is_encoder_decoder or not kind.can_generate():
            raise ReportError(
                f"{self.checkpoint.name} is a {kind.__name__}, and eval needs a model that continues text. "
                "`bitfold inspect` checks the weights of any model."
            )

    def tokenizer(self) -> Any:
        return reading.read_tokenizer(self.checkpoint)

    def model(self, beside: torch.device, spill: bool) -> Any:
        """On the device that the packed model had. With `spill`, what does not fit there spills to other devices."""
        checkpoint, config = self.checkpoint, self.config()
        source: dict[str, Any] = {"pretrained_model_name_or_path": checkpoint.folder}
        if not _transformers_can_read(checkpoint):
            weights = dict(checkpoint.stream(decode=True, verify=checkpoint.packed))
            source = {"pretrained_model_name_or_path": None, "state_dict": weights}
        model = reading.model_class(checkpoint, config, None).from_pretrained(
            **source,
            config=config,
            generation_config=_generation_config(checkpoint),
            dtype=torch.bfloat16,
            device_map="sequential" if spill and beside.type == "cuda" else {"": beside},
        )
        # Given the folder, transformers applies an adapter that lies beside the weights.
        if "state_dict" in source and (adapter := adapters.find(checkpoint)):
            adapter.apply(model)
        return model


def _generation_config(checkpoint: Checkpoint) -> Any:
    with checkpoint.readable_folder() as folder:
        if "generation_config.json" in checkpoint.files:
            return GenerationConfig.from_pretrained(folder)
        return GenerationConfig.from_pretrained(folder, CONFIG, _from_model_config=True)


def _transformers_can_read(checkpoint: Checkpoint) -> bool:
    """Whether transformers, given the folder, would find these very weights."""
    if checkpoint.packed or checkpoint.is_cast:
        return False
    if (checkpoint.folder / "model.safetensors").exists():
        return list(checkpoint.shards) == ["model.safetensors"]
    return not checkpoint.single and "model.safetensors.index.json" in checkpoint.files
