"""`bitfold doctor`."""

import typer

from bitfold.cli.output import JsonFlag
from bitfold.cli.reporting import HtmlFile, report


def command(as_json: JsonFlag = False, html: HtmlFile = None) -> None:
    """Check the driver, GPUs, library and versions, and run a self-test."""
    from bitfold.reports.doctor import doctor

    if not report(doctor, as_json, html)["ok"]:
        raise typer.Exit(1)
