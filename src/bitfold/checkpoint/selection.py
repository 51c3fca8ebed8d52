"""Which of a plain folder's files make up the model."""

import re
from collections.abc import Collection, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from bitfold.checkpoint.files import MAX_FILES, CheckpointError, check_limit, check_name, is_plain_name, read_json
from bitfold.checkpoint.folder import Folder
from bitfold.checkpoint.guard import CONFIG

PIPELINE_INDEX = "model_index.json"
_STEMS = ("model", "diffusion_pytorch_model")
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(\..*)?\.safetensors")
_INDEX = re.compile(r".*\.safetensors\.(.*\.)?index\.(.*\.)?json")
_USUAL = re.compile(r"(model|(diffusion_)?pytorch_model)([.-].+)?\.(safetensors|bin)(\..*index.*\.json)?")
# What leaves "model.variant" of the names of its file, shards and index.
_SHARDING = re.compile(r"-\d+-of-\d+|\.safetensors|\.index|\.json$")
_USUAL_PICKLE = re.compile(r"(diffusion_)?pytorch_model\.bin(\.index\.json)?")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
PICKLES = (".bin", ".pt", ".pth", ".ckpt")


@dataclass(frozen=True)
class Selection:
    files: list[str]
    index: str | None = None
    places: dict[str, str] = field(default_factory=dict)  # tensor: file, as the index has it


def _indexed(folder: Folder, index: str) -> Selection:
    path = folder.path(index)
    places = read_json(path).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise CheckpointError(f"{path} has no weight_map that lists tensors. Correct it, or fetch it again.")
    places = {
        tensor: check_name(file.removeprefix("./") if isinstance(file, str) else file, path)
        for tensor, file in places.items()
    }
    files = sorted(set(places.values()))
    check_limit(len(files), MAX_FILES, "files", path)
    for file in files:
        if not folder.has(file):
            raise CheckpointError(
                f"{path} names the shard {file}, which is missing. "
                f"Download it, or remove the index if it is left over from other files.{folder.remark}"
            )
    return Selection(files, index, places)


def named(folder: Folder, name: str) -> Selection:
    """One weight file, or the files of one index."""
    return _indexed(folder, name) if name.endswith(".json") else Selection([name])


def usual_names(variant: str | None) -> list[str]:
    """In the hosts' order. Where saves have left both, transformers takes the file, and diffusers the index."""
    tag = f".{variant}" if variant else ""
    indexes = [f".safetensors.index{tag}.json", f"{tag}.safetensors.index.json", f".safetensors{tag}.index.json"]
    single = f"{tag}.safetensors"
    return [*(_STEMS[0] + end for end in (single, *indexes)), *(_STEMS[1] + end for end in (*indexes, single))]


def usual(folder: Folder, variant: str | None) -> Selection | None:
    """The weights under the names that transformers and diffusers give them."""
    found = list(filter(folder.has, usual_names(variant)))
    for index in filter(_INDEX.fullmatch, found[1:]):
        # An index that has the file among its shards is no older save's.
        with suppress(CheckpointError):
            if found[0] in (whole := _indexed(folder, index)).files:
                return whole
    return named(folder, found[0]) if found else None


def is_usual(name: str) -> bool:
    """Whether a host would give this name to weights or an index, of any variant and format."""
    return bool(_USUAL.fullmatch(name))


def superseded(present: Iterable[str], written: Collection[str]) -> list[str]:
    """An earlier save's files, shards and indexes of the same model and variant as those just written."""
    models = {_SHARDING.sub("", name) for name in written}
    ours = (name for name in present if ".safetensors" in name and name not in written)
    return [name for name in ours if is_usual(name.rpartition("/")[2]) and _SHARDING.sub("", name) in models]


def _whole_set_of_shards(folder: Folder, files: list[str]) -> bool:
    shards = [shard for file in files if (shard := _SHARD.fullmatch(file))]
    if len(shards) < len(files) or len({shard.group(1, 3, 4) for shard in shards}) != 1:
        return False
    if len(shards) < int(shards[0][3]):
        raise CheckpointError(
            f"{folder.label} has {len(shards)} of {int(shards[0][3])} shards like {files[0]}, and no index. "
            f"Download the rest.{folder.remark}"
        )
    return True


def choose(folder: Folder, variant: str | None, configured: object) -> Selection | None:
    """The folder's weights. As in diffusers, a folder that lacks `variant` gives its default ones."""
    if isinstance(configured, str) and folder.has(check_name(configured, f"The config of {folder.label}")):
        return named(folder, configured)
    for tag in (variant, None, "bf16"):
        if selection := usual(folder, tag):
            return selection
    listing = folder.listing()
    if any(map(_USUAL_PICKLE.fullmatch, listing)):  # which a host would take, so the rest are other weights
        return None
    indexes = [name for name in listing if _INDEX.fullmatch(name)]
    files = [name for name in listing if name.endswith(".safetensors")]
    files = [name for name in files if name not in ADAPTER_WEIGHTS] or files
    if len(indexes) == 1:
        return _indexed(folder, indexes[0])
    if not files:
        return None
    if not indexes and (_whole_set_of_shards(folder, files) or len(files) == 1):
        return Selection(files)
    choices = indexes or files
    raise CheckpointError(
        f"{folder.label} holds several checkpoints ({', '.join(choices[:5])}{', ...' * (len(choices) > 5)}). "
        f"Name one, as in {folder.label.rstrip('/')}/{choices[0]}, or give a variant."
    )


def is_weights(name: str) -> bool:
    return name.endswith(".safetensors") or bool(_INDEX.fullmatch(name))


def has_weights(folder: Folder) -> bool:
    """A pickle may be anything, so it counts only under a host's name for weights, or beside a model's config."""
    pickles = PICKLES if folder.has(CONFIG) else ()
    return any(is_weights(name) or is_usual(name) or name.endswith(pickles) for name in folder.listing())


def subfolders(folder: Folder) -> list[str]:
    """The subfolders that are parts of a diffusers pipeline or a sentence-transformers model."""
    present = [name[:-1] for name in folder.listing() if name.endswith("/") and is_plain_name(name[:-1])]
    if folder.has(PIPELINE_INDEX):
        parts = read_json(folder.path(PIPELINE_INDEX))
        return [name for name in present if name in parts]
    paths = {module["path"] for module in sentence_modules(folder)}
    return [name for name in present if name in paths]


def sentence_modules(folder: Folder) -> list[dict[str, str]]:
    """The modules of a sentence-transformers model, each with its `path` and `type`."""
    modules = read_json(folder.path("modules.json"), list) if folder.has("modules.json") else []
    return [{key: str(each.get(key)) for key in ("path", "type")} for each in modules if isinstance(each, dict)]


def read_by_the_host(folder: Folder, part: str, config: dict[str, Any] | None, tensors: Iterable[str]) -> set[str]:
    """The tensors of the subfolder `part` that a host reads past its loader, and so must find unpacked."""
    for module in sentence_modules(folder):
        own = module["type"].startswith("sentence_transformers.") and not module["type"].endswith("Transformer")
        if own and module["path"] == part:
            return set(tensors)
    # transformers reads the layers for multi-token prediction when generate() asks for them.
    text = (config or {}).get("text_config")
    text = text if isinstance(text, dict) else config or {}
    if not any(value for key, value in text.items() if "nextn" in key or "mtp" in key):
        return set()
    depth = text.get("num_hidden_layers")
    beyond = range(depth, depth + 16) if isinstance(depth, int) else ()
    drafting = re.compile("|".join([r"(^|\.)mtp[._]", *(rf"^model\.(language_model\.)?layers\.{n}\." for n in beyond)]))
    return set(filter(drafting.search, tensors))


def part_at_top(index: dict[str, Any], config: dict[str, Any] | None, in_subfolders: Container[str]) -> str | None:
    """The part of a pipeline that has no subfolder, and whose config lies at the top, as in the DDPM pipelines."""
    wanted = [(config or {}).get("_class_name", "")]
    parts = (name for name, entry in index.items() if isinstance(entry, list) and entry[1:] == wanted)
    return next((name for name in parts if name not in in_subfolders), None)


def no_weights(folder: Folder) -> CheckpointError:
    listing = folder.listing()
    if found := [name for name in listing if name.endswith(".gguf")]:
        advice = f"It has GGUF files ({found[0]}), which Bitfold does not read: use the original bf16 model instead."
    elif found := [name for name in listing if name.endswith(PICKLES)]:
        advice = (
            f"It has pickled files ({found[0]}), which Bitfold never opens because they can run code. If you trust "
            "them, convert them to safetensors by loading the model and calling save_pretrained."
        )
    else:
        advice = "Give a model's folder, its Hub id, or a .safetensors file."
    return CheckpointError(f"{folder.label} has no safetensors weights. {advice}{folder.remark}")
