"""Follows a host's upload of packed weights, for which it has no hook. It has put the Hub's card in the folder."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationDelete, HfApi

from bitfold.checkpoint import card, resolve
from bitfold.checkpoint.finding import holds_packs
from bitfold.checkpoint.inventory import INVENTORY
from bitfold.checkpoint.selection import is_usual, superseded
from bitfold.errors import BitfoldError


def push(own: Callable[..., Any], options: dict[str, Any]) -> Any:
    folder, repository, before = Path(options["working_dir"]), options["repo_id"], options.get("files_timestamps")
    paths = [*folder.glob("*"), *(folder.glob("*/*") if before is None else ())]
    sent = [path for path in paths if is_usual(path.name) and path.stat().st_mtime > (before or {}).get(path.name, 0)]
    if not any(map(holds_packs, sent)):
        return own(**options)
    names = [path.relative_to(folder).as_posix() for path in sent]
    for name in superseded([path.name for path in folder.iterdir()], names):
        (folder / name).unlink()
    with suppress(BitfoldError):  # the rest of the folder may be anything
        if not options.get("subfolder") and (saved := resolve(folder)).packed:
            card.write_card(saved, repository)
    if before == {}:  # The card tells the source, so a push has the same side files as a bf16 model's.
        (folder / INVENTORY).unlink(missing_ok=True)
    commit = own(**options)
    # Packs make fewer shards than the bf16 model that they may replace, whose index a host would go on loading.
    api, revision = HfApi(token=options.get("token")), getattr(commit, "pr_revision", None) or options.get("revision")
    prefix = f"{options['subfolder']}/" if options.get("subfolder") else ""
    if stale := superseded(api.list_repo_files(repository, revision=revision), [prefix + name for name in names]):
        removals = list(map(CommitOperationDelete, stale))
        api.create_commit(repository, removals, commit_message="Remove the replaced weights", revision=revision)
    return commit
