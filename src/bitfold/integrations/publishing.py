"""Saving and pushing a host's model as a packed folder."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from torch import Tensor, nn

from bitfold import checkpoint
from bitfold.checkpoint import card
from bitfold.checkpoint.manifest import MANIFEST
from bitfold.integrations.origin import origin_of
from bitfold.nn import summarize


def save(
    model: nn.Module,
    tensors: Iterable[tuple[str, Tensor]],
    path: str | os.PathLike[str],
    write_configs: Callable[[Path], object],
    **how: Any,
) -> None:
    origin, layout = origin_of(model), summarize(model).layout_to_save
    checkpoint.save(path, origin.with_unused(tensors, path), write_configs, layout=layout, source=origin.source, **how)


def save_as_host(write: Callable[..., None], stem: str, options: dict[str, Any]) -> None:
    """Follows the arguments of a host's `save_pretrained`, which replaces an earlier model."""
    if not options.get("is_main_process", True):
        return
    folder = options["save_directory"]
    before = {path.name: path.stat().st_ino for path in Path(folder).glob("*") if path.is_file()}
    write(folder, stem=".".join(filter(None, [stem, options.get("variant")])), replace=True)
    if options.get("push_to_hub"):
        api = HfApi(token=options.get("token"))
        name = options.get("repo_id") or Path(folder).name
        name = api.create_repo(name, private=options.get("private"), exist_ok=True).repo_id
        written = [
            path.name
            for path in Path(folder).glob("*")
            if path.is_file() and before.get(path.name) != path.stat().st_ino
        ]
        published = Path(api.hf_hub_download(name, "README.md")) if api.file_exists(name, "README.md") else None
        Path(folder, "README.md").unlink(missing_ok=True)  # as the hosts do, since it may be the user's notes
        card.write_card(folder, name, published=published)
        commit: dict[str, Any] = {option: options.get(option) for option in ("commit_message", "create_pr")}
        api.upload_folder(repo_id=name, folder_path=folder, allow_patterns=[*written, "README.md"], **commit)


def add_card(folder: str | os.PathLike[str], repository: str) -> None:
    """Says on the model card of a folder that is packed, or has packed parts, what it is and how to load it."""
    if Path(folder, MANIFEST).exists() or any(Path(folder).glob(f"*/{MANIFEST}")):
        card.write_card(folder, repository)
