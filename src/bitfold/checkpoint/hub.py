"""A model on the Hugging Face Hub, as a folder whose files arrive in the Hub cache when asked for."""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from io import BytesIO
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from bitfold.checkpoint.files import MAX_HEADER_BYTES, CheckpointError
from bitfold.checkpoint.folder import Folder
from bitfold.checkpoint.header import Header, read_header, take_header

T = TypeVar("T")

_TIMEOUT_SECONDS = 15
_PAUSES = (0.5, 2.0)  # in seconds, before each further try; few, since the cache may serve instead
_LONGEST_PAUSE = 30  # whatever the Hub asks for
_DOWNLOADS_AT_ONCE = 8
_FIRST_READ_BYTES = 1 << 17  # holds most headers


def ask(request: Callable[[], T], explain: Callable[[Exception, int | None], str]) -> T:
    """Makes a request that is safe to repeat. The client repeats only some kinds."""
    pauses = list(_PAUSES)
    while True:
        try:
            return request()
        except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
            refusal = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
            response = getattr(refusal, "response", None)
            status, asked = (response.status_code, response.headers.get("Retry-After", "")) if response else (None, "")
            if not pauses or (status and status < 500 and status not in (408, 429)):
                raise CheckpointError(explain(refusal, status)) from error
        time.sleep(max(pauses.pop(0), min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else 0))


class _NoBar(hub.utils.tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str | None = None
    token: str | bool | None = None
    cache_dir: str | Path | None = None
    force_download: bool = False
    downloaded: set[Path] = field(default_factory=set)  # and so checked, in this run

    @property
    def cache(self) -> Path:
        root = Path(self.cache_dir or constants.HF_HUB_CACHE).expanduser()
        return root / repo_folder_name(repo_id=self.id, repo_type="model")

    def cached_snapshot(self) -> Path | None:
        revision = self.revision or "main"
        reference = self.cache / "refs" / revision
        snapshot = self.cache / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
        return snapshot if snapshot.is_dir() else None

    def folder(self, info: hub.ModelInfo) -> "HubFolder":
        hashes = {file.rfilename: file.lfs.sha256 if file.lfs else file.blob_id for file in info.siblings or ()}
        return HubFolder(self.cache / "snapshots" / str(info.sha), self.id, self, str(info.sha), hashes)

    def explain(self, error: Exception, status: int | None) -> str:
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

    def start_of(self, name: str, commit: str, length: int) -> tuple[bytes, int | None]:
        """A file's first bytes, and its size."""
        headers = hub.utils.build_hf_headers(token=self.token)
        headers |= {"Range": f"bytes=0-{length - 1}", "Accept-Encoding": "identity"}
        url = hub.hf_hub_url(self.id, name, revision=commit)
        with hub.get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS) as response:
            hub.utils.hf_raise_for_status(response)
            # A server that ignores the range sends the whole file.
            data = next(response.iter_bytes(length), b"")
        size = response.headers.get("Content-Range" if response.status_code == 206 else "Content-Length", "")
        size = size.rpartition("/")[2]
        return data, int(size) if size.isdecimal() else None


@dataclass(eq=False, repr=False)
class HubFolder(Folder):
    """One commit of a repository."""

    _repository: Repository
    _commit: str
    _hashes: dict[str, str | None]  # every file's name, and its hash where the Hub tells it
    _prefix: str = ""
    _remote_headers: dict[str, Header] = field(default_factory=dict, init=False)

    def child(self, name: str) -> "HubFolder":
        inside = {path[len(name) + 1 :]: value for path, value in self._hashes.items() if path.startswith(f"{name}/")}
        return replace(super().child(name), _hashes=inside, _prefix=f"{self._prefix}{name}/")

    def _entries(self) -> Iterable[str]:
        return {"".join(name.partition("/")[:2]) for name in self._hashes}

    def has(self, name: str) -> bool:
        return name in self._hashes

    def _published_hash(self, name: str) -> str | None:
        return self._hashes.get(name) or super()._published_hash(name)

    def check_published(self, names: list[str]) -> None:
        super().check_published([name for name in names if self.root / name not in self._repository.downloaded])

    def _is_here(self, name: str) -> bool:
        path = self.root / name
        return path.exists() and (path in self._repository.downloaded or not self._repository.force_download)

    def fetch(self, names: Collection[str]) -> None:
        if wanted := [name for name in names if name in self._hashes and not self._is_here(name)]:
            # Unlike an executor's, these threads do not keep the process alive after Ctrl-C.
            with ThreadPool(_DOWNLOADS_AT_ONCE) as pool:
                pool.map(self._download, wanted, chunksize=1)
        for name in names:
            if (remote := self._remote_headers.get(name)) is not None:
                if read_header(self.root / name).text != remote.text:
                    raise CheckpointError(f"The header of {self.label}/{name} arrived damaged. Run again.")
                self._remote_headers.pop(name, None)

    def _download(self, name: str) -> None:
        repository, path = self._repository, self.root / name
        # By branch, not by commit, so that the cache can find the model again when offline.
        options: Any = {"revision": repository.revision, "token": repository.token, "cache_dir": repository.cache_dir}
        options |= {} if name.endswith(".safetensors") else {"tqdm_class": _NoBar}
        download = partial(hub.hf_hub_download, repository.id, self._prefix + name, **options)
        for force in (repository.force_download, True):
            ask(partial(download, force_download=force), repository.explain)
            if not path.exists():
                raise CheckpointError(f"The download of {self.label} was cut off, or the model changed. Run again.")
            if self._is_as_published(name):
                repository.downloaded.add(path)
                return
        # Other programs would take it from the cache unchecked.
        path.resolve().unlink()
        path.unlink(missing_ok=True)
        raise CheckpointError(
            f"{self.label}/{name} arrived damaged: it does not have the Hub's hash. "
            "Check the connection and any proxy or mirror, and run again."
        )

    def header(self, name: str) -> Header:
        if self._is_here(name):
            return super().header(name)
        start_of = partial(self._repository.start_of, self._prefix + name, self._commit)
        start, size = ask(partial(start_of, _FIRST_READ_BYTES), self._repository.explain)
        if len(start) < (length := 8 + int.from_bytes(start[:8], "little")) <= 8 + MAX_HEADER_BYTES:
            start, size = ask(partial(start_of, length), self._repository.explain)
        header = self._remote_headers[name] = take_header(BytesIO(start).read, size, f"{self.label}/{name}")
        return header


@dataclass(eq=False, repr=False)
class _CachedFolder(Folder):
    """What the cache holds of a repository that the Hub did not list, which may be only some of its files."""

    _outage: str | None
    remark = " Only the Hub cache was searched, as the Hub is out of reach or offline mode is on: run again online."

    def require_whole(self) -> list[str]:
        doubt = f"The Hub cache may hold only some of the files of {self.label}"
        if self._outage:
            raise CheckpointError(f"{self._outage} {doubt}: to take just those, set HF_HUB_OFFLINE=1.")
        return [f"{doubt}, and offline the Hub cannot be asked. Those found were taken: {', '.join(self.listing())}."]


def open_repository(repository: Repository, local_files_only: bool) -> Folder:
    """The repository as the Hub lists it or, failing that, as the cache holds it."""
    try:
        hub.utils.validate_repo_id(repository.id)
    except errors.HFValidationError as error:
        raise CheckpointError(
            f"{repository.id!r} is not a file, a folder or a Hub id. Give a path, or an id of the form owner/model."
        ) from error
    outage = None
    if not (local_files_only or constants.HF_HUB_OFFLINE):
        api, revision = hub.HfApi(token=repository.token), repository.revision
        info = partial(api.model_info, repository.id, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS)
        try:
            return repository.folder(ask(info, repository.explain))
        except CheckpointError as error:
            outage = str(error)
    if snapshot := repository.cached_snapshot():
        return _CachedFolder(snapshot, repository.id, outage)
    raise CheckpointError(
        outage
        or f"{repository.id} is not a file or folder here, nor in the Hub cache, and downloads are turned off. "
        "Check the spelling, or unset HF_HUB_OFFLINE and local_files_only."
    )
