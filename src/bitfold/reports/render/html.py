"""A report as one page that needs no other file, no network and no script."""

import os
from collections.abc import Mapping
from html import escape
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import bitfold
from bitfold import _atomic
from bitfold.reports import render
from bitfold.reports.errors import ReportError
from bitfold.reports.render.blocks import Block, Table
from bitfold.text import clean

_STYLE = """
:root { color-scheme: light dark; --rule: #8884; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem; }
h1, h2, p { overflow-wrap: anywhere; }
p { margin: .4rem 0; }
.scroll { overflow-x: auto; margin: .5rem 0 1.2rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .8rem; border-bottom: 1px solid var(--rule); text-align: right; vertical-align: top; }
th, td { white-space: pre; } th { vertical-align: bottom; border-bottom-width: 2px; }
.text { text-align: left; white-space: normal; max-width: 28rem; overflow-wrap: break-word; }
tbody tr:hover { background: #8882; } .total tbody tr:last-child { font-weight: bold; }
figure.scroll { margin-top: 1.8rem; } svg { width: 100%; min-width: 36rem; height: auto; }
svg text { fill: currentColor !important; }
footer { margin-top: 2.5rem; opacity: .7; font-size: .85rem; }
"""


def page(result: Mapping[str, Any]) -> str:
    """The page for the result of fit, inspect, evaluate, doctor or a benchmark."""
    document = render.document(result)
    lines = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>{_text(document.title)}</title>\n<style>{_STYLE}</style>\n</head>\n<body>",
        f"<h1>{_text(document.title)}</h1>",
        *map(_block, document.blocks),
        f"<footer>Bitfold {bitfold.__version__}</footer>\n</body>\n</html>\n",
    ]
    return "\n".join(lines)


def check(path: str | os.PathLike[str]) -> Path:
    """Raises, before any long work, if `write` would refuse the path."""
    target = Path(os.path.expanduser(path))
    if target.is_dir():
        raise ReportError(f"{target} is a folder. Name a file for the page, such as {target / 'report.html'}.")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise ReportError(f"Cannot write {target}: its folder is missing or read-only. Choose another path.")
    # `--html model.safetensors`, with the page's name forgotten, must not cost the model.
    if os.path.lexists(target) and not (target.is_file() and _replaceable(target)):
        raise ReportError(f"{target} exists and is not a web page, so it is not replaced. Choose another name.")
    return target


def write(result: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Writes the page whole or not at all. It replaces an earlier page, and no other kind of file."""
    target = check(path)
    text = page(result)
    try:
        _atomic.write_text(target, text)
    except OSError as error:
        raise ReportError(f"Cannot write {target}: {error.strerror}. Make room, or choose another path.") from error


def _replaceable(path: Path) -> bool:
    with open(path, "rb") as file:
        return path.suffix.lower() in (".html", ".htm") or file.read(15) in (b"", b"<!doctype html>")


def _text(text: str) -> str:
    return escape(clean(text))


def _block(block: Block) -> str:
    if isinstance(block, str):
        return f"<p>{_text(block)}</p>"
    if isinstance(block, Table):
        return _table(block)
    if not find_spec("matplotlib"):
        return f"<p>{_text(block.title)}: to draw this plot, install Bitfold's plots extra, or matplotlib.</p>"
    from bitfold.reports.render import plots

    return f'<figure class="scroll" role="img" aria-label="{_text(block.title)}">{plots.svg(block)}</figure>'


def _table(table: Table) -> str:
    def row(tag: str, cells: list[str]) -> str:
        classes = [' class="text"' * (number < table.text_columns) for number in range(len(cells))]
        inside = "".join(f"<{tag}{kind}>{_text(cell)}</{tag}>" for kind, cell in zip(classes, cells, strict=True))
        return f"<tr>{inside}</tr>\n"

    return (
        f'<h2>{_text(table.title)}</h2>\n<div class="scroll{" total" * table.total}"><table>\n'
        f"<thead>{row('th', table.columns)}</thead>\n<tbody>\n{''.join(row('td', cells) for cells in table.rows)}"
        "</tbody></table></div>"
    )
