"""Runs `transformers serve` on packed weights. Its --quantization flag knows only bitsandbytes."""

import logging
from typing import Any

import typer
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager

from bitfold.config import BitfoldConfig
from bitfold.integrations.serving.settings import read_config

_LOADER = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"  # as in transformers 5.17
_Stock: Any = getattr(model_manager, _LOADER)


class _OnceHandler(logging.StreamHandler):
    """`generate` would repeat its remarks for every request."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._said:
            self._said.add(text)
            super().emit(record)


_HANDLER = _OnceHandler()


class PackingLoader(_Stock):
    """The server pickles its loader for the model's process, which therefore imports Bitfold too."""

    def get_quantization_config(self) -> BitfoldConfig:
        log = logging.getLogger("bitfold")  # tells what was saved
        log.addHandler(_HANDLER)
        log.setLevel(logging.INFO)
        return read_config()


def run(arguments: list[str]) -> None:
    """Serves until it is stopped. The arguments are those of `transformers serve`."""
    setattr(model_manager, _LOADER, PackingLoader)
    app = typer.Typer(add_completion=False)
    app.command()(Serve)
    typer.main.get_command(app).main(arguments, "transformers serve")
