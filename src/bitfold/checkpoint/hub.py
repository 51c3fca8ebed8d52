"""A model on the Hugging Face Hub, as a folder whose files arrive in the Hub cache when asked for."""

import glob
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from bitfold.checkpoint.files import CheckpointError
from bitfold.checkpoint.folder import Folder
from bitfold.checkpoint.header import Header, parse_header

_LIST_TIMEOUT_SECONDS = 15


class _NoBar(hub.utils.tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str | None = None
    token: str | bool | None = None
    cache_dir: str | Path | None = None

    @property
    def cache(self) -> Path:
        root = Path(self.cache_dir or constants.HF_HUB_CACHE).expanduser()
        return root / repo_folder_name(repo_id=self.id, repo_type="model")

    def cached_snapshot(self) -> Path | None:
        revision = self.revision or "main"
        reference = self.cache / "refs" / revision
        snapshot = self.cache / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
        return snapshot if snapshot.is_dir() else None

    def explain(self, error: Exception) -> str:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{self.id} is gated. Accept its terms at {constants.ENDPOINT}/{self.id}, "
                "then log in with `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.id} has no revision {self.revision!r}. Give a branch, tag or commit that it has."
        if status in (401, 403, 404):
            return (
                f"{self.id} is not a file or folder here, and the Hugging Face Hub has no such model for you "
                f"(HTTP {status}). Check the spelling; if it is private, log in with `hf auth login` or set HF_TOKEN."
            )
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            return f"Cannot download {self.id} into {self.cache}: {cause}. Make room there, or set HF_HOME."
        return (
            f"Cannot get {self.id} from the Hugging Face Hub: {cause}. "
            "Check the connection and run again, or give a local folder."
        )


class HubFolder(Folder):
    def __init__(self, repository: Repository, root: Path, label: str, names: set[str], prefix: str = "") -> None:
        super().__init__(root, label)
        self._repository = repository
        self._names = names
        self._prefix = prefix

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub client passes on the errors of whichever HTTP library it uses
            cause = error.__cause__
            refusal = cause if isinstance(cause, errors.HfHubHTTPError) else error
            raise CheckpointError(self._repository.explain(refusal)) from error

    def child(self, name: str) -> Folder:
        names = {path.removeprefix(f"{name}/") for path in self._names if path.startswith(f"{name}/")}
        return HubFolder(self._repository, self.root / name, self._label_of(name), names, f"{self._prefix}{name}/")

    def listing(self) -> list[str]:
        return sorted({"".join(name.partition("/")[:2]) for name in self._names if not name.startswith(".")})

    def has(self, name: str) -> bool:
        return name in self._names

    def fetch(self, names: Collection[str]) -> None:
        wanted = [name for name in names if name in self._names and not (self.root / name).exists()]
        if not wanted:
            return
        repository = self._repository
        with self._explained():
            # By branch, not by commit, so that the cache can find the model again when offline.
            options: Any = {
                "revision": repository.revision,
                "token": repository.token,
                "cache_dir": repository.cache_dir,
            }
            if any(name.endswith(".safetensors") for name in wanted):
                patterns = [glob.escape(self._prefix + name) for name in wanted]
                hub.snapshot_download(repository.id, allow_patterns=patterns, **options)
            else:
                for name in wanted:
                    hub.hf_hub_download(repository.id, self._prefix + name, tqdm_class=_NoBar, **options)
        if not all((self.root / name).exists() for name in wanted):
            raise CheckpointError(f"The download of {self.label} was cut off, or the model changed. Run again.")

    def header(self, name: str) -> Header:
        if (self.root / name).exists():
            return super().header(name)
        repository = self._repository
        with self._explained():
            remote = hub.HfApi().parse_safetensors_file_metadata(
                repository.id, self._prefix + name, revision=repository.revision, token=repository.token
            )
        fields = {tensor: vars(info) for tensor, info in remote.tensors.items()}
        return parse_header(json.dumps({**fields, "__metadata__": remote.metadata}), self._label_of(name))


def open_repository(repository: Repository, local_files_only: bool) -> Folder:
    """The repository as the Hub lists it or, failing that, as the cache holds it."""
    try:
        hub.utils.validate_repo_id(repository.id)
    except errors.HFValidationError as error:
        raise CheckpointError(
            f"{repository.id!r} is not a file, a folder or a Hub id. Give a path, or an id of the form owner/model."
        ) from error
    failure = None
    if local_files_only or constants.HF_HUB_OFFLINE:
        problem = (
            f"{repository.id} is not a file or folder here, nor in the Hub cache, and downloads are turned off. "
            "Check the spelling, or unset HF_HUB_OFFLINE and local_files_only."
        )
    else:
        try:
            info = hub.HfApi().model_info(
                repository.id, revision=repository.revision, token=repository.token, timeout=_LIST_TIMEOUT_SECONDS
            )
            names = {sibling.rfilename for sibling in info.siblings or ()}
            return HubFolder(repository, repository.cache / "snapshots" / str(info.sha), repository.id, names)
        except Exception as error:  # as in HubFolder._explained
            failure, problem = error, repository.explain(error)
    if snapshot := repository.cached_snapshot():
        remark = " Only the Hub cache was searched, as the Hub is out of reach or offline mode is on: run again online."
        return Folder(snapshot, repository.id, remark)
    raise CheckpointError(problem) from failure
