"""safetensors reads a tensor's memory through its pointer, and has no hook for a tensor that has none."""

from pathlib import Path
from typing import Any

from safetensors import torch as writers  # not an attribute of its package yet, if it has only just been imported

from bitfold._core.tensor.storage import TypedPackedStorage
from bitfold.integrations.patches.savers import unpacking

_open = writers.safe_open


def _pointer(storage: TypedPackedStorage) -> int:
    """Savers find tied weights by their storage, and ask `storage()` where `untyped_storage()` has no pointer."""
    return storage._packed.as_strided((), (), 0).data_ptr()


def _open_checked(filename: Any, *args: Any, **kwargs: Any) -> Any:
    """`load_file` is how `Trainer` resumes from a packed checkpoint, and it knows no checksum."""
    file = _open(filename, *args, **kwargs)
    if "bitfold" in (file.metadata() or {}):
        from bitfold.checkpoint import resolve

        (checkpoint := resolve(Path(filename))).check_unused(checkpoint.tensors, False)
    return file


writers.safe_open = _open_checked  # type: ignore[assignment, misc]
# Every writer goes through this one, however the caller imported it.
writers._flatten_as_ptr = unpacking(writers._flatten_as_ptr)
# Only now: without the line above, a saver that got past this would read the made-up pointer.
TypedPackedStorage.data_ptr = _pointer  # type: ignore[attr-defined]
