"""Publishing a packed checkpoint on the Hugging Face Hub, in one commit."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub

from bitfold.checkpoint import card, verifying
from bitfold.checkpoint.contents import is_document
from bitfold.checkpoint.files import CheckpointError
from bitfold.checkpoint.hub import retried
from bitfold.checkpoint.manifest import MANIFEST
from bitfold.checkpoint.model import Checkpoint
from bitfold.checkpoint.packing import Progress, no_progress, require_packed
from bitfold.checkpoint.restoring import CARD, SOURCE_CARD
from bitfold.checkpoint.selection import PICKLES, is_weights
from bitfold.errors import ArgumentError, DamagedError
from bitfold.text import cause_of

T = TypeVar("T")

_TIMEOUT_SECONDS = 120  # of silence; the Hub may take a minute over a commit


@dataclass(frozen=True)
class Upload:
    url: str
    files: list[str]
    removed: list[str]
    warnings: list[str]


def _ask(repository: str, request: Callable[[], T]) -> T:
    def limited() -> T:
        # The client's uploading calls take no time limit, and its session has none.
        session = hub.get_session()
        before, session.timeout = session.timeout, _TIMEOUT_SECONDS
        try:
            return request()
        finally:
            session.timeout = before

    try:
        return retried(limited)
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            raise CheckpointError(
                f"The Hub does not let you write to {repository} (HTTP {status}). Check the owner's name, and log in "
                "with `hf auth login`, or set HF_TOKEN, using a token that may write."
            ) from error
        raise CheckpointError(f"Cannot upload to {repository}: {cause_of(error)}. Run again to resume.") from error


def _files(packed: Checkpoint) -> dict[str, Path]:
    names = [*packed.shards] if packed.single else packed.model_files()
    paths = {name: packed.folder / name for name in names}
    if card.has_source_card(packed):
        paths[SOURCE_CARD] = paths[CARD]
    return {name: path for name, path in paths.items() if name != CARD and path.is_file()}


def upload(
    packed: Checkpoint,
    repository: str,
    *,
    private: bool = False,
    replace: bool = False,
    source: str | None = None,
    progress: AbstractContextManager[Progress] | None = None,
) -> Upload:
    """Verifies a packed checkpoint, and uploads it with a model card. Nothing on this machine is changed.

    A repository that holds weights is refused, unless `replace` is set: then safetensors files that remain are removed.
    """
    require_packed(packed)
    try:
        hub.utils.validate_repo_id(repository)
    except hub.errors.HFValidationError as error:
        raise ArgumentError(f"{repository!r} is not a Hub id. Give one of the form owner/model.") from error
    card.model_card(packed, repository, source)  # a fault in it shows before anything is created
    with progress or nullcontext(no_progress) as advance:
        if faults := verifying.weight_faults(packed, advance):
            raise DamagedError(f"{faults[0]} Nothing was uploaded.")
    warnings = list(verifying.changed_files(packed, documents=False))

    api = hub.HfApi()
    url = _ask(repository, lambda: api.create_repo(repository, private=private or None, exist_ok=True))
    repository = url.repo_id
    info = _ask(repository, lambda: api.model_info(repository, timeout=_TIMEOUT_SECONDS))
    if private and not info.private:
        raise CheckpointError(f"{repository} exists and is public. Make it private on the Hub, or choose another name.")
    present = [file.rfilename for file in info.siblings or ()]
    if not replace and (held := [name for name in present if is_weights(name) or name.endswith(PICKLES)]):
        raise CheckpointError(
            f"{repository} already holds weights ({held[0]}). Choose another name, or pass --replace."
        )

    # The licence that a repository has is its owner's choice.
    files = {
        name: path
        for name, path in _files(packed).items()
        if name == SOURCE_CARD or not (is_document(name) and name in present)
    }
    published = Path(_ask(repository, lambda: api.hf_hub_download(repository, CARD))) if CARD in present else None
    removed = [name for name in present if name not in files and (is_weights(name) or name in (MANIFEST, SOURCE_CARD))]
    operations: list[hub.CommitOperation] = [
        *(hub.CommitOperationAdd(name, path) for name, path in files.items()),
        hub.CommitOperationAdd(CARD, card.model_card(packed, repository, source, published).encode()),
        *map(hub.CommitOperationDelete, removed),
    ]
    packed.confirm_unchanged()
    _ask(
        repository, lambda: api.create_commit(repository, operations, commit_message="Upload weights packed by Bitfold")
    )
    return Upload(str(url), sorted([*files, CARD]), removed, warnings)
