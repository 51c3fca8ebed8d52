import io
import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from rich.console import Console
from safetensors.torch import save_file

import bitfold
from bitfold.cli import main
from bitfold.reports import html
from bitfold.reports.render import terminal

pytest.importorskip("matplotlib")

HOSTILE = "<script>alert(1)<img src=x>\"'[bold]$\\x$\x1b[2J"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


def kernels(model="Shape"):
    rows = [
        {"model": model, "product": "layer", "tokens": tokens, "engine": engine, "microseconds": us, "speedup": 90 / us}
        for tokens in (1, 8)
        for engine, us in (("bf16", 90.0), ("compact", 72.0), ("peer", 100.0))
    ]
    return {"kind": "kernels", "machine": {"gpu": "Some GPU"}, "method": "Made up for a test.", "rows": rows}


def assert_inert(source):
    page = Page(source)
    assert {"svg", "table"} <= page.tags
    assert not page.tags & {"script", "img", "link"}
    assert all(link.startswith("#") for link in page.links)
    assert HOSTILE.replace("\x1b", "\\x1b") in page.text
    assert "\x1b" not in source


@pytest.mark.parametrize("command", ["fit", "inspect"])
def test_names_stay_text(command, tmp_path, capsys):
    model = tmp_path / f"{HOSTILE}.safetensors"
    save_file({f"{HOSTILE}.0.w": torch.randn(64, 256).bfloat16(), HOSTILE: torch.ones(4)}, model)
    with pytest.raises(SystemExit, match="0"):
        main([command, str(model), "--html", str(tmp_path / "page.html")])
    printed = capsys.readouterr()
    assert "[bold]" in printed.out
    assert "\x1b[2J" not in printed.out + printed.err
    assert_inert((tmp_path / "page.html").read_text(encoding="utf-8"))


@pytest.mark.parametrize(("kind", "cell"), [("kernels", "1.25x"), ("generate", "1.25")])
def test_benchmark_pages(kind, cell):
    source = html.page(kernels(HOSTILE) | {"kind": kind})
    assert_inert(source)
    assert f"<td>{cell}</td>" in source


def test_a_page_replaces_only_a_page(tmp_path):
    result = {"kind": "cpu", "rows": [{"threads": 2}]}
    (precious := tmp_path / "model.safetensors").write_bytes(b"weights")
    for path in (precious, tmp_path, tmp_path / "missing" / "page.html"):
        with pytest.raises(bitfold.BitfoldError):
            html.write(result, path)
    (tmp_path / "page.html").write_text("old")
    html.write(result, tmp_path / "page.html")
    assert "threads" in (tmp_path / "page.html").read_text()
    assert precious.read_bytes() == b"weights"
    assert len(list(tmp_path.iterdir())) == 2


def test_the_speed_plot_script(tmp_path):
    (tmp_path / "result.json").write_text(json.dumps(kernels()))
    script = Path(__file__).parents[2] / "benchmarks" / "plot_speed.py"
    subprocess.run([sys.executable, script, tmp_path / "result.json", "--out", tmp_path / "speed.svg"], check=True)
    words = set(ElementTree.parse(tmp_path / "speed.svg").getroot().itertext())
    assert {"bf16", "compact", "peer", "Shape, layer, on Some GPU"} <= words


def test_a_narrow_terminal_cuts_no_figure():
    console = Console(file=io.StringIO(), force_terminal=True, width=20)
    terminal.show({"kind": "cpu", "rows": [{"engine": "compact", "a": 123456789, "b": 987654321}]}, console)
    assert "compact  123,456,789  987,654,321" in console.file.getvalue()


def test_without_matplotlib_a_page_keeps_its_tables(monkeypatch):
    drawn = Page(html.page(kernels()))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    bare = Page(html.page(kernels()))
    assert {"svg", "table"} <= drawn.tags and "table" in bare.tags and "svg" not in bare.tags
    assert "plots extra" in bare.text
