"""`bitfold unpack`."""

from pathlib import Path
from typing import Annotated

import typer

from bitfold.cli.options import Packed, Revision
from bitfold.cli.output import JsonFlag, note, print_json, progress, say, size


def command(
    packed: Packed,
    out: Annotated[Path, typer.Argument(help="The folder to make, or one .safetensors file.", metavar="OUT")],
    revision: Revision = None,
    as_json: JsonFlag = False,
) -> None:
    """Give back the files that a folder was packed from, byte for byte."""
    from bitfold.checkpoint import packing, resolve, staging

    out = out.expanduser()
    staging.check_free(out)
    packing.require_packed(resolve(packed, revision=revision, download=False))
    checkpoint = resolve(packed, revision=revision)
    total = packing.source_bytes(checkpoint)
    with progress("Unpacking", total) as advance:
        warnings = packing.unpack(checkpoint, out, advance)
    for warning in warnings:
        note(f"Warning: {warning}")
    tensors = sum(len(part.tensors) for _, part in checkpoint.walk())
    if as_json:
        print_json({"packed": packed, "out": str(out), "tensors": tensors, "bytes": total, "warnings": warnings})
    else:
        say(f"Wrote {out}: {tensors} tensors, {size(total)}, each with its source's SHA-256.")
