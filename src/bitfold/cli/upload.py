"""`bitfold upload`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from bitfold.cli.output import JsonFlag, note, print_json, progress, say, say_left_out


def command(
    packed: Annotated[Path, typer.Argument(help="A packed folder or file.", metavar="PACKED")],
    repository: Annotated[str, typer.Argument(help="The Hub id to publish it under.", metavar="OWNER/MODEL")],
    private: Annotated[bool, typer.Option("--private", help="Make the repository private.")] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Replace the weights that it holds.")] = False,
    source: Annotated[str | None, typer.Option(help="The Hub id of the source, for the card.", metavar="ID")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Verify a packed model, and upload it to the Hugging Face Hub with a model card."""
    from bitfold.checkpoint import packing, resolve, uploading

    checkpoint = resolve(packed)
    bar = progress("Verifying", packing.source_bytes(checkpoint))
    done = uploading.upload(checkpoint, repository, private=private, replace=replace, source=source, progress=bar)
    for warning in done.warnings:
        note(f"Warning: {warning}")
    held = [prefix + name for prefix, part in checkpoint.walk() for name in [*part.files, *part.others]]
    left_out = [] if checkpoint.single else sorted({*held} - {*done.files})
    if as_json:
        print_json({"packed": str(packed), **asdict(done), "left_out": left_out})
    else:
        say(f"Uploaded {len(done.files)} files, with a model card, to {done.url}: {', '.join(done.files)}")
        if done.removed:
            say(f"Removed from it: {', '.join(done.removed)}")
        say_left_out(left_out)
