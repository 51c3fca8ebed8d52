"""The commands, and the options that belong to none of them."""

from importlib import import_module
from typing import Annotated

import typer

import bitfold

COMMANDS = (
    "run",
    "pack",
    "unpack",
    "verify",
    "upload",
    "inspect",
    "fit",
    "doctor",
    "bench",
    "tune",
    "eval",
    "serve",
    "exec",
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"bitfold {bitfold.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Run models from losslessly packed bf16 weights, in about a third less memory."""


def build() -> typer.Typer:
    app = typer.Typer(
        callback=_options,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for name in COMMANDS:
        module = import_module(f"bitfold.cli.{name}")
        if isinstance(module.command, typer.Typer):
            app.add_typer(module.command, name=name)
        else:
            app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(module.command)
    return app
