"""`bitfold pack`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bitfold.cli.options import Layout, Revision
from bitfold.cli.output import JsonFlag, print_json, progress, say, size

if TYPE_CHECKING:
    from bitfold.checkpoint import Checkpoint


def _report(source: "Checkpoint", packed: "Checkpoint", layout: str) -> dict[str, Any]:
    from bitfold.checkpoint.codec import reason_to_keep

    tensors = [
        (info, shard.source.entries[name])
        for _, part in packed.walk()
        for shard in part.shards.values()
        for name, info in shard.tensors.items()
        if name not in shard.shadowed
    ]
    unchanged: dict[str, dict[str, int]] = {}
    for info, entry in tensors:
        if not info.layout:
            kept = unchanged.setdefault(reason_to_keep(entry) or "no smaller when packed", {"tensors": 0, "bytes": 0})
            kept["tensors"] += 1
            kept["bytes"] += info.nbytes
    packs = [info for info, _ in tensors if info.layout]
    weights = sum(info.nbytes for info in packs) // 2
    return {
        "source": source.name,
        "out": packed.name,
        "layout": layout,
        "tensors": len(tensors),
        "packed_tensors": len(packs),
        "source_bytes": sum(info.nbytes for info, _ in tensors),
        "packed_bytes": sum(info.stored_bytes for info, _ in tensors),
        "bits_per_weight": 8 * sum(info.stored_bytes for info in packs) / weights if weights else None,
        "unchanged": unchanged,
        "left_out": [prefix + name for prefix, part in source.walk() for name in part.left_out],
    }


def _print(report: dict[str, Any]) -> None:
    before, after = report["source_bytes"], report["packed_bytes"]
    say(f"Wrote {report['out']}: {size(before)} -> {size(after)}, {1 - after / before if before else 0:.1%} smaller.")
    if report["packed_tensors"]:
        say(
            f"Packed {report['packed_tensors']} of {report['tensors']} tensors ({report['layout']}, "
            f"{report['bits_per_weight']:.2f} bits a weight). Each decodes to its source, bit for bit."
        )
    for reason, kept in report["unchanged"].items():
        say(f"Kept {kept['tensors']} unchanged ({size(kept['bytes'])}): {reason}.")
    if names := report["left_out"]:
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        say(f"Left out, as no part of the model: {', '.join(names[:8])}{more}")


def command(
    source: Annotated[str, typer.Argument(help="A Hub id, a folder or one safetensors file.", metavar="SOURCE")],
    out: Annotated[Path, typer.Argument(help="The folder to make.", metavar="OUT")],
    layout: Annotated[Layout, typer.Option(help="compact is smallest, fast takes 12 bits.")] = Layout.compact,
    variant: Annotated[str | None, typer.Option(help="Take files like model.NAME.safetensors.", metavar="NAME")] = None,
    revision: Revision = None,
    as_json: JsonFlag = False,
) -> None:
    """Pack a checkpoint into a smaller folder, losing nothing."""
    from bitfold.checkpoint import codec, packing, resolve, staging

    out = out.expanduser()
    staging.check_free(out)
    # The headers show whether there is anything to pack, before the weights are downloaded.
    packing.require_packable(resolve(source, variant=variant, revision=revision, download=False))
    checkpoint = resolve(source, variant=variant, revision=revision)
    with progress("Packing", packing.source_bytes(checkpoint)) as advance:
        packing.pack(checkpoint, out, layout.value, advance)
    report = _report(checkpoint, resolve(out), codec.file_layout(layout.value))
    print_json(report) if as_json else _print(report)
