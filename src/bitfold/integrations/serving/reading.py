"""A checkpoint, plain or packed, as the stream of tensors that an engine's loaders take."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from bitfold.checkpoint import Checkpoint, CheckpointError, resolve
from bitfold.tensor import PackedTensor


class Reader:
    def __init__(self, device: torch.device, verify: bool) -> None:
        self._device = device
        self._verify = verify
        self.stored_layout: str | None = None
        self.current: str | None = None  # describes the tensor being loaded, for messages

    def packed(self, model: str, revision: str | None, cache: str | None) -> Iterator[tuple[str, torch.Tensor]]:
        checkpoint = resolve(model, revision=revision, cache_dir=cache)
        self.stored_layout = checkpoint.stored_layout
        return self._stream([checkpoint])

    def plain(self, files: Sequence[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Reads the files that the engine chose."""
        if others := [file for file in files if not file.endswith(".safetensors")]:
            raise CheckpointError(f"Bitfold reads only safetensors, not {others[0]}. Convert the checkpoint first.")
        parts = [resolve(Path(file)) for file in files]
        if not any(info.dtype == "BF16" for part in parts for info in part.tensors.values()):
            parts[0].require_bf16()
        return self._stream(parts)

    def _stream(self, parts: list[Checkpoint]) -> Iterator[tuple[str, torch.Tensor]]:
        # In order of name, a layer's pieces come together even if they lie in different files.
        homes = {name: part for part in parts for name in part.tensors}
        for name in sorted(homes):
            self.current = None
            tensor = homes[name].read(name, verify=self._verify)
            if isinstance(tensor, PackedTensor):
                tensor = tensor.to(self._device).unpack()  # type: ignore[attr-defined]
            self.current = f"{name}, of shape {list(tensor.shape)}"
            yield name, tensor
        self.current = None
