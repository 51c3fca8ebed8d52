"""The model card of a packed checkpoint: a section of Bitfold's, above the card that the source had."""

import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from bitfold.checkpoint.files import CheckpointError, read_bytes
from bitfold.checkpoint.finding import locate
from bitfold.checkpoint.model import Checkpoint
from bitfold.checkpoint.restoring import CARD
from bitfold.errors import BitfoldError
from bitfold.text import cause_of, clean, size

_START, _END = "<!-- Bitfold writes this section again at each upload. -->", "<!-- End of Bitfold's section. -->"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def _code(text: object) -> str:
    """Names come from files, and must not turn into markup."""
    return "`" + re.sub(r"[`\s]", " ", clean(text)) + "`"


def _origin(packed: Checkpoint, source: str | None) -> dict[str, Any]:
    origin = packed.source
    if source and source != origin.get("name"):
        origin |= {"name": source, "repository": source, "revision": None}
    if not _HUB_ID.fullmatch(str(origin.get("repository"))):
        origin.pop("repository", None)
    return origin


def _provenance(origin: dict[str, Any]) -> str:
    """A folder's name is its owner's business, and tells a reader nothing."""
    name = "a bf16 model"
    if repository := origin.get("repository"):
        name = f"[{_code(origin.get('name') or repository)}](https://huggingface.co/{repository})"
        name += f" at revision {_code(origin['revision'])}" if origin.get("revision") else ""
        name = f"a model that was loaded from {name}, as it was when saved" if origin.get("saved") else name
    text = f"These are the weights of {name}, packed by Bitfold."
    match origin.get("cast"):
        case {"values": int(values), "changed_values": int(changed)}:
            outcome = f"{changed:,}" if changed else "none"
            text += f" They were first cast to bf16, which changed {outcome} of {values:,} values."
    return f"{text} Packing is lossless: every bf16 weight comes back bit for bit."


def _usage(packed: Checkpoint, repository: str) -> str:
    repository += f"/{packed.named_file}" if packed.single else ""
    code = f"import bitfold  # the usual loaders then work too\n\nmodel = bitfold.from_pretrained({repository!r})"
    if packed.single or (packed.config is None and not packed.components):
        code = f"from bitfold.checkpoint import resolve\n\ntensors = dict(resolve({repository!r}).stream())"
    unpack = f"{_code(shlex.join(['bitfold', 'unpack', repository, 'OUT']))} gives ordinary safetensors files."
    install = "Loading needs Bitfold. To install it, run `pip install .` in a clone of its source."
    return f"{install}\n\n```python\n{code}\n```\n\n{unpack}"


def _section(packed: Checkpoint, repository: str, origin: dict[str, Any]) -> str:
    tensors = packed.all_tensors.values()
    before, after = sum(info.nbytes for info in tensors), sum(info.stored_bytes for info in tensors)
    sizes = f"| {size(before)} | {size(after)} | {1 - after / max(before, 1):.1%} | {packed.stored_layout or 'none'} |"
    table = ["| Unpacked | Packed | Saved | Layout |", "|---|---|---|---|", sizes]
    return "\n".join([_START, "", _provenance(origin), "", *table, "", _usage(packed, repository), "", _END])


def _read(path: Path | None) -> hub.ModelCard:
    if not (path and path.exists()):
        return hub.ModelCard("---\n{}\n---\n")
    data = read_bytes(path)
    try:
        return hub.ModelCard(data.decode("utf-8-sig"), ignore_metadata_errors=True)
    except Exception as error:  # YAML has its own kinds
        raise CheckpointError(f"{path} is not a model card: {cause_of(error)}. Correct it.") from error


def _prose(card: hub.ModelCard) -> str:
    before, _, rest = card.text.partition(_START)
    return before + rest.rpartition(_END)[2]


def _joined(published: hub.ModelCard, local: hub.ModelCard) -> hub.ModelCard:
    """The Hub's card stays whole, with its licence and gate. The folder's adds what that does not say."""
    known = published.data.to_dict()
    for key, value in local.data.to_dict().items():
        if key not in known and not (key.startswith("license") and "license" in known):
            published.data[key] = value
    if " ".join(_prose(local).split()) not in " ".join(_prose(published).split()):
        published.text = f"{published.text.rstrip()}\n\n{_prose(local).lstrip()}"
    return published


def model_card(packed: Checkpoint, repository: str, source: str | None = None, published: Path | None = None) -> str:
    """The text of README.md for this Hub repository. What the folder's card and the `published` one say stays."""
    origin, card = _origin(packed, source), _read(None if packed.single else packed.folder / CARD)
    card = _joined(_read(published), card) if published else card
    tags = card.data.get("tags") or []
    card.data["tags"] = list(dict.fromkeys([*(tags if isinstance(tags, list) else [tags]), "bitfold"]))
    if origin.get("repository") not in (None, repository) and (
        source or not (published and card.data.get("base_model"))
    ):
        card.data["base_model"] = origin["repository"]
        # The Hub's word for another encoding of the same model.
        card.data["base_model_relation"] = None if origin.get("saved") else "quantized"
    if origin.get("repository") and not card.data.get("license"):
        with suppress(BitfoldError):  # The source's, if the Hub or its cache has the source's card.
            folder, _ = locate(origin["repository"], origin.get("revision"))
            for key, value in _read(folder.path(CARD)).data.to_dict().items():
                if key.startswith("license"):
                    card.data[key] = value
    section = _section(packed, repository, origin)
    before, found, rest = card.text.partition(_START)
    card.text = before + section + rest.rpartition(_END)[2] if found else f"{section}\n\n{card.text.lstrip()}"
    return card.content


def write_card(packed: Checkpoint, repository: str) -> None:
    """Adds Bitfold's section to the card in a packed folder that another program will upload."""
    text, path = model_card(packed, repository), packed.folder / CARD
    path.unlink(missing_ok=True)  # it may be a link
    path.write_text(text, encoding="utf-8", newline="")
