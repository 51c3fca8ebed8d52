"""A model's tensors and settings, found without reading or downloading a weight."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bitfold.checkpoint import Checkpoint, CheckpointError, TensorInfo, casting, resolve
from bitfold.checkpoint.files import read_json
from bitfold.checkpoint.finding import locate
from bitfold.checkpoint.guard import CONFIG, unguarded
from bitfold.checkpoint.inventory import INVENTORY
from bitfold.checkpoint.selection import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_weights
from bitfold.reports import kinds
from bitfold.reports.fit import configs
from bitfold.text import size

_ADAPTER_WEIGHTS = ADAPTER_WEIGHTS[0]  # the one with a header
# Where ModelOpt, AutoGPTQ, AutoAWQ and Quanto have kept their settings.
_QUANTISATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json", "quanto_qmap.json")
# Words in the names of the methods that vLLM serves.
_SERVED_METHODS = ("fp8", "fp4", "modelopt", "hf_quant_config", "compressed-tensors", "awq", "gptq", "auto-round")
_OPTIONAL_PARTS = re.compile("vision|visual|audio|mtp")


@dataclass
class Metadata:
    tensors: list[TensorInfo]
    source: str  # "headers" or "config"
    decoder: Any = None  # the language model's config, if there is one
    notes: list[str] = field(default_factory=list)
    quantisation: str | None = None
    unquantised_parameters: int | None = None
    remainder: list[TensorInfo] = field(default_factory=list)  # of a quantised release, what `bitfold serve` packs
    adapter_bytes: int = 0  # never packed

    @property
    def parameters(self) -> int | None:
        """A quantised release's tensors hold scales too, and several weights in one element."""
        return self.unquantised_parameters if self.quantisation else sum(math.prod(t.shape) for t in self.tensors)

    def cast(self) -> None:
        """As `--dtype bfloat16` would."""
        for place, info in enumerate(self.tensors):
            if info.dtype in casting.FLOATS and not info.xxh3 and not self.quantisation:
                self.tensors[place] = info.as_bf16()


def read(name: str | os.PathLike[str]) -> Metadata:
    """From safetensors headers where there are any, and else from config.json. An adapter counts with its base."""
    try:
        folder, file = locate(name)
    except CheckpointError:
        return _read_model(name)  # which may find a config in the cache
    if file not in (None, ADAPTER_CONFIG, _ADAPTER_WEIGHTS) or not folder.has(ADAPTER_CONFIG):
        return _read_model(name)
    base: str | None
    if folder.has(CONFIG) and any(is_weights(each) and each != _ADAPTER_WEIGHTS for each in folder.listing()):
        base = os.fspath(name).removesuffix(file or "")
    elif not isinstance(base := read_json(folder.path(ADAPTER_CONFIG)).get("base_model_name_or_path") or None, str):
        raise CheckpointError(f"{folder.label} is a PEFT adapter that names no base model. Ask about the base model.")
    try:
        found = _read_model(base)
    except CheckpointError as error:
        raise CheckpointError(f"{folder.label} is an adapter, and its base model cannot be opened: {error}") from error
    if folder.has(_ADAPTER_WEIGHTS):
        found.adapter_bytes = sum(entry.nbytes for entry in folder.header(_ADAPTER_WEIGHTS).entries.values())
        own = f"and its own {size(found.adapter_bytes)}, which are not packed"
    else:
        own = f"but not its own, as it has no {_ADAPTER_WEIGHTS}"
    found.notes.append(f"This is an adapter. The weights are those of its base, {base}, {own}.")
    return found


def _read_model(name: str | os.PathLike[str]) -> Metadata:
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path) and path.suffix.lower() == ".json" and not is_weights(path.name) and path.name != INVENTORY:
        return _from_config(path, [])
    if os.path.isfile(path / CONFIG) and not any(path.glob("*.safetensors")):
        return _from_config(path / CONFIG, [])
    try:
        checkpoint = resolve(name, download=False)
    except CheckpointError as error:
        if os.path.isfile(path / CONFIG):
            raise CheckpointError(f"{error} For an estimate without it, name the folder's {CONFIG}.") from error
        if not os.path.lexists(path) and (cached := _cached_config(os.fspath(name))):
            return _from_config(cached, [f"Only the config could be used: {error}"])
        raise
    return of_checkpoint(checkpoint)


def of_checkpoint(checkpoint: Checkpoint) -> Metadata:
    found = Metadata(list(checkpoint.all_tensors.values()), "headers")
    found.quantisation = next(filter(None, (_quantisation(part) for _, part in checkpoint.walk())), None)
    if checkpoint.config is None or _is_diffusers(checkpoint.config):
        found.notes.append(f"There is no {CONFIG} for a language model, so no KV cache is counted.")
        return found
    found.decoder = configs.decoder_config(checkpoint.config, checkpoint.name, found.notes)
    if found.quantisation:
        found.unquantised_parameters = configs.count_parameters(checkpoint.config)
    if checkpoint.config.get("tie_word_embeddings", getattr(found.decoder, "tie_word_embeddings", False)):
        _drop_tied_head(found)
    if found.quantisation:
        found.remainder = _remainder(found.tensors, found.quantisation, checkpoint.config)
    return found


def _remainder(tensors: list[TensorInfo], method: str, config: dict[str, Any]) -> list[TensorInfo]:
    from bitfold.integrations.serving.layers import is_packable

    if not any(word in method.lower() for word in _SERVED_METHODS) or configs.dtype_of(config, []) != "BF16":
        return []
    # Scales may be bf16 matrices too. Encoders and drafts are often not packed, or not loaded.
    weights = [info for info in tensors if info.name.endswith(".weight") and not _OPTIONAL_PARTS.search(info.name)]
    return [info for info in weights if is_packable(info.name.removesuffix(".weight"), info.dtype, info.shape)]


def _is_diffusers(config: dict[str, Any]) -> bool:
    return "_class_name" in config and "model_type" not in config


def _quantisation(checkpoint: Checkpoint) -> str | None:
    beside = (f"see {name}" for name in _QUANTISATION_FILES if name in (*checkpoint.files, *checkpoint.others))
    return configs.quantisation(checkpoint.config or {}) or next(beside, None)


def _from_config(path: Path, notes: list[str]) -> Metadata:
    raw = unguarded(read_json(path))
    beside = path.name == CONFIG and any(path.with_name(name).is_file() for name in _QUANTISATION_FILES)
    tensors = configs.tensors(raw, str(path), notes, quantised=beside)
    return Metadata(tensors, "config", configs.decoder_config(raw, str(path), notes), notes)


def _cached_config(name: str) -> Path | None:
    """Looking at a Hub repository leaves its config in the cache, even if it has no safetensors."""
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, CONFIG)
    except (ValueError, OSError):
        return None
    return Path(cached) if isinstance(cached, str) else None


def _drop_tied_head(found: Metadata) -> None:
    tables = {info.shape for info in found.tensors if kinds.kind(info.name, info.shape) == "embedding"}
    for info in found.tensors:
        if kinds.kind(info.name, info.shape) == "output head" and info.shape in tables:
            found.tensors.remove(info)
            found.notes.append(f"{info.name} is tied to the embedding, so the two are counted once.")
            return
