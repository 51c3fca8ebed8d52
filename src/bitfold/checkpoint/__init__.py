"""Finding, reading, writing and verifying checkpoints, plain or packed. Importing this does not import torch."""

from bitfold.checkpoint.files import CheckpointError
from bitfold.checkpoint.finding import resolve
from bitfold.checkpoint.model import Checkpoint, TensorInfo
from bitfold.checkpoint.state_dicts import save_file

__all__ = ["Checkpoint", "CheckpointError", "TensorInfo", "resolve", "save_file"]
