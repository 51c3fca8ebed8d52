"""`bitfold verify`."""

from typing import Annotated

import typer

from bitfold.cli.options import Packed, Revision
from bitfold.cli.output import JsonFlag, note, print_json, progress, say, size
from bitfold.errors import DamagedError


def command(
    packed: Packed,
    against: Annotated[str | None, typer.Option(help="Also compare with this checkpoint.", metavar="SOURCE")] = None,
    revision: Revision = None,
    as_json: JsonFlag = False,
) -> None:
    """Decode a packed folder or file and check it against its source's hashes."""
    from bitfold.checkpoint import packing, resolve, verifying

    checkpoint = resolve(packed, revision=revision, download=False, salvage=True)
    packing.require_packed(checkpoint)
    checkpoint.download()
    dtype = "bfloat16" if checkpoint.source.get("cast") else None
    source = None if against is None else resolve(against, variant=verifying.variant_of(checkpoint), dtype=dtype)
    total = packing.source_bytes(checkpoint)
    tensors = sum(len(part.tensors) for _, part in checkpoint.walk())
    with progress("Verifying", total + (packing.source_bytes(source) if source else 0)) as advance:
        faults = verifying.verify(checkpoint, source, advance)
        warnings = list(verifying.changed_files(checkpoint, documents=True))
        for warning in warnings:
            note(f"Warning: {warning} The weights do not depend on it.")
        if as_json:
            summary = {"packed": packed, "against": against, "tensors": tensors, "bytes": total}
            print_json({"ok": not faults, **summary, "faults": faults, "warnings": warnings})
        if faults:
            more = f" That is the first of {len(faults)} faults; --json lists them all." if faults[1:] else ""
            raise DamagedError(faults[0] + more)
    if not as_json:
        compared = f", and equal those of {against}{' once cast to bf16' if dtype else ''}" if source else ""
        say(f"{packed} is sound: its {tensors} tensors ({size(total)}) decode to their SHA-256{compared}.")
