"""`bitfold fit`."""

from typing import Annotated

import typer

from bitfold.cli.options import KvCache, Layout
from bitfold.cli.output import JsonFlag
from bitfold.cli.reporting import HtmlFile, KvCacheOption, report


def command(
    model: Annotated[str, typer.Argument(help="A Hub id, folder, safetensors file or config.json.", metavar="MODEL")],
    gpu: Annotated[
        str | None,
        typer.Option(help="24GB, rtx4090 or installed. Without it, common cards are compared.", metavar="SIZE|NAME"),
    ] = None,
    context: Annotated[str, typer.Option(help="Tokens in the KV cache; 8k is 8192.", metavar="TOKENS")] = "8192",
    layout: Annotated[Layout, typer.Option(help="auto is counted as compact, its smallest choice.")] = Layout.compact,
    kv_cache: KvCacheOption = KvCache.bf16,
    as_json: JsonFlag = False,
    html: HtmlFile = None,
) -> None:
    """Show whether a model fits a GPU, downloading no weights."""
    from bitfold.reports.fit import fit

    report(lambda: fit(model, gpu, context, layout=layout.value, kv_cache=kv_cache.value), as_json, html)
