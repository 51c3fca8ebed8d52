"""`bitfold unpack`."""

from pathlib import Path
from typing import Annotated

import typer

from bitfold.cli.options import Packed, Revision
from bitfold.cli.output import JsonFlag, note, print_json, progress, say, say_left_out, size


def command(
    packed: Packed,
    out: Annotated[Path, typer.Argument(help="The folder to make, or one .safetensors file.", metavar="OUT")],
    revision: Revision = None,
    as_json: JsonFlag = False,
) -> None:
    """Give back the files that a folder or file was packed from, byte for byte."""
    from bitfold.checkpoint import atomic_output, packing, resolve

    out = out.expanduser()
    atomic_output.check_free(out, for_file=packing.is_one_file(out))
    checkpoint = resolve(packed, revision=revision, download=False, salvage=True)
    packing.require_packed(checkpoint)
    checkpoint.download()
    total = packing.source_bytes(checkpoint)
    with progress("Unpacking", total) as advance:
        warnings = packing.unpack(checkpoint, out, advance)
    for warning in warnings:
        note(f"Warning: {warning}")
    tensors = sum(len(part.tensors) for _, part in checkpoint.walk())
    left_out, hidden = packing.left_out(checkpoint, out), packing.left_out(checkpoint, out, hidden=True)
    if as_json:
        written = {"packed": packed, "out": str(out), "tensors": tensors, "bytes": total}
        print_json({**written, "warnings": warnings, "left_out": left_out, "hidden": hidden})
    else:
        say(f"Wrote {out}: {tensors} tensors, {size(total)}, each with its source's SHA-256.")
        say_left_out(left_out + hidden)
