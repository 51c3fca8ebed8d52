"""Checking a packed folder against its own hashes, and against its source."""

from collections.abc import Iterator

from bitfold.checkpoint import inventory, numpy_packs
from bitfold.checkpoint.contents import is_document
from bitfold.checkpoint.files import FETCH_AGAIN, CheckpointError
from bitfold.checkpoint.inventory import INVENTORY
from bitfold.checkpoint.model import Checkpoint, TensorInfo
from bitfold.checkpoint.packing import Progress, no_progress, require_packed
from bitfold.checkpoint.restoring import originals
from bitfold.checkpoint.selection import usual_names
from bitfold.errors import BitfoldError, DamagedError, NewerFormatError


def variant_of(checkpoint: Checkpoint) -> str | None:
    """The variant that a checkpoint is, or was packed from, going by the names of its files."""
    names = (name for _, part in checkpoint.walk() for name in (part.shards if len(part.shards) == 1 else part.files))
    return next((tag for name in names for tag in name.split(".") if name in usual_names(tag)), None)


def weight_faults(packed: Checkpoint, advance: Progress = no_progress) -> list[str]:
    """Decodes every tensor, and checks it against its source's SHA-256."""
    packed.download()
    faults = []
    for _, part in packed.walk():
        for info in (info for shard in part.shards.values() for info in shard.tensors.values()):
            try:
                part.check_source(info)
            except (CheckpointError, DamagedError, NewerFormatError) as error:
                faults.append(str(error))
            advance(info.nbytes)
    return faults


def changed_files(packed: Checkpoint, documents: bool) -> Iterator[str]:
    """What has happened since packing to the model card and other documents, or else to the files that loaders read."""
    remedy = "" if documents else f" If that was not meant: {FETCH_AGAIN}"
    for _, part in packed.walk():
        try:
            if INVENTORY in part.others and not documents:
                inventory.read(part.location)
        except BitfoldError as error:
            yield str(error)
        for name in part.inventory.files if part.inventory else ():
            now_at = originals(part).get(name, name) if documents else name
            try:
                if is_document(name) == documents and part.has_changed(name, now_at):
                    yield f"{part.folder / now_at} has changed since it was packed.{remedy}"
            except BitfoldError as error:
                yield str(error)


def _tensors(checkpoint: Checkpoint) -> dict[str, tuple[Checkpoint, TensorInfo]]:
    return {prefix + name: (part, info) for prefix, part in checkpoint.walk() for name, info in part.tensors.items()}


def _differences(packed: Checkpoint, source: Checkpoint, advance: Progress) -> Iterator[str]:
    ours, theirs = _tensors(packed), _tensors(source)
    remedy = "Check that this is its source, or pack it again."
    for name, (part, info) in theirs.items():
        if name not in ours:
            yield f"Tensor {name} of {source.name} is not in {packed.name}. {remedy}"
        else:
            own_part, own = ours[name]
            digest = own.sha256 or numpy_packs.sha256(own_part.source_slices(own))
            if (own.dtype, own.shape, digest) != (info.dtype, info.shape, numpy_packs.sha256(part.source_slices(info))):
                yield f"Tensor {name} differs between {packed.name} and {source.name}. {remedy}"
        advance(info.nbytes)
    for name in sorted(ours.keys() - theirs.keys()):
        yield f"Tensor {name} of {packed.name} is not in {source.name}. {remedy}"


def verify(packed: Checkpoint, against: Checkpoint | None = None, advance: Progress = no_progress) -> list[str]:
    """Decodes every tensor, checks every hash but those of documents, and returns what is wrong."""
    require_packed(packed)
    faults = [*weight_faults(packed, advance), *changed_files(packed, documents=False)]
    if against:
        against.check_published()
        faults += _differences(packed, against, advance)
        against.confirm_unchanged()
    return faults
