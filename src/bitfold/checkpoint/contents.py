"""What travels with the weights: the files that a loader reads, the card and the licence, and nothing else.

A model's folder is often a working folder too, with keys, data and scripts in it. So a file is taken for its exact
name, or because a file that was taken names it, and never for its extension.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from bitfold.checkpoint.files import CheckpointError, is_plain_name, read_bytes, read_json
from bitfold.checkpoint.folder import Folder
from bitfold.checkpoint.selection import ADAPTER_CONFIG, ADAPTER_WEIGHTS, sentence_modules

_SETTINGS = r"""(
    (generation|tokenizer|(video_)?preprocessor|processor|audio_tokenizer|scheduler|guider|modular|adapter)_config
    | (hf_quant|quantize|quant|quantization|sentence_[a-z-]+|router|cnn|lstm|wordembedding|whitespacetokenizer)_config
    | config(_sentence_transformers)? | (modular_)?model_index | modules | chat_template | speaker_embeddings_path
)\.json"""
_TOKENIZER = r"""(
    tokenizer | tekken | special_tokens_map | added_tokens | (entity_|target_)?vocab | vocab-(src|tgt) | normalizer
    | byte_maps | emoji | word_(pronunciation|shape)
)\.json | (vocab|merges|dict)\.txt | tokenizer\.model(\.v\d\w*)? | (source|target)\.spm | bpe\.codes
| (spiece|spm|spm_char|sentencepiece(\.bpe)?|tiktoken)\.model | prophetnet\.tokenizer | chat_template\.jinja"""
# What single model classes open: Qwen2.5-Omni's voices, MMS's languages, and heads that are stored apart.
_OF_ONE_CLASS = r"spk_dict\.pt | adapter\.[\w-]+\.safetensors | (head|readout)\.safetensors"
_READ_BY_LOADERS = re.compile("|".join([_SETTINGS, _TOKENIZER, _OF_ONE_CLASS]), re.VERBOSE)
_DOCUMENT = re.compile(
    r"""readme(\.source)?\.md | ((model|weights?|code|third[-_]party)[-_])?
    (licen[cs]es?|notices?|copying|(acceptable_)?use_policy)([-_.](model|weights?|code|mit|apache))?(\.(md|txt|rst))?""",
    re.VERBOSE | re.IGNORECASE,
)
_MISTRAL = re.compile(r"tekken\.json|tokenizer\.model\.v.*|consolidated.*\.safetensors")
_SUBFOLDERS = {"additional_chat_templates": r".*\.jinja", "custom_generate": r"generate\.py|requirements\.txt"}
_NAMING_CODE = re.compile(r"((\w+_)?config|(modular_)?model_index)\.json")


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)


def _named_in_settings(name: str, settings: dict[str, Any]) -> Iterator[str]:
    """A model's own code, which is given as "module.Class" or in a pipeline as ["module", "Class"]."""
    for reference in _texts([settings.get("auto_map"), settings.get("custom_pipelines")]):
        yield reference.rpartition("--")[2].rpartition(".")[0] + ".py"
    yield from _texts(settings.get("fast_tokenizer_files"))
    for part, entry in settings.items() if name.endswith("index.json") else ():
        if isinstance(entry, list) and entry:
            yield f"{entry[0]}.py" if part == "_class_name" else f"{part}/{entry[0]}.py"


def _named_in_code(name: str, source: bytes) -> Iterator[str]:
    """The modules that it imports from beside it, and a tokenizer's vocabulary. The code is parsed, and not run."""
    home = name.split("/")[:-1]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = [*home[: max(0, len(home) + 1 - node.level)], *filter(None, (node.module or "").split("."))]
            for parts in (module, [*module, "__init__"], *([*module, alias.name] for alias in node.names)):
                yield "/".join(parts) + ".py"
        elif isinstance(node, ast.Assign) and "vocab_files_names" in ast.dump(node.targets[0]).lower():
            yield from _texts([each.value for each in ast.walk(node.value) if isinstance(each, ast.Constant)])


def _named_in(folder: Folder, name: str) -> list[str]:
    # A damaged file is reported by whatever needs its contents.
    with suppress(CheckpointError, SyntaxError, ValueError, RecursionError):
        if name == "modules.json":
            return [f"{module['type'].rpartition('.')[0]}.py" for module in sentence_modules(folder)]
        if _NAMING_CODE.fullmatch(name):
            return list(_named_in_settings(name, read_json(folder.path(name))))
        if name.endswith(".py"):
            return list(_named_in_code(name, read_bytes(folder.path(name))))
    return []


def companions(folder: Folder) -> list[str]:
    """The files that go with a folder's weights."""
    listing = folder.listing()
    found = [name for name in listing if is_read_by_loaders(name) or is_document(name)]
    found += [name for name in ADAPTER_WEIGHTS if name in listing and ADAPTER_CONFIG in listing]
    found += ["params.json"] * ("params.json" in listing and any(map(_MISTRAL.fullmatch, listing)))
    for name, pattern in _SUBFOLDERS.items():
        found += [f"{name}/{inner}" for inner in folder.child(name).listing() if re.fullmatch(pattern, inner)]
    for name in found:  # which grows meanwhile
        found += sorted(
            {each for each in _named_in(folder, name) if is_plain_name(each) and folder.has(each)} - {*found}
        )
    return sorted(filter(is_plain_name, found))


def is_read_by_loaders(name: str) -> bool:
    return bool(_READ_BY_LOADERS.fullmatch(name.rpartition("/")[2]))


def is_document(name: str) -> bool:
    """Whether a file is for people, as a model card or a licence is."""
    return bool(_DOCUMENT.fullmatch(name.rpartition("/")[2]))


def needed(names: Iterable[str]) -> list[str]:
    """The files that loading may need. Asking for a README too would fail where the Hub cache is read-only."""
    return [name for name in names if not is_document(name)]


def others(folder: Folder, kept: Iterable[str]) -> Iterator[str]:
    """Everything in a folder but `kept`. A subfolder, whose name ends with "/", stands for all that it holds."""
    inside: dict[str, list[str]] = {}
    for name in kept:
        first, slash, rest = name.partition("/")
        inside.setdefault(first + slash, []).append(rest)
    for name in folder.listing(hidden=True):
        if name not in inside:
            yield name
        elif "" not in inside[name]:
            yield from (name + inner for inner in others(folder.child(name[:-1]), inside[name]))
