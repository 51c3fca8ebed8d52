"""The nodes and templates in ComfyUI's own page. Needs $COMFYUI_DIR, playwright, and chromium on PATH."""

import json
import shutil
from pathlib import Path

import pytest

from .server import CHECKOUT, NODE_PACK, serving

pytestmark = pytest.mark.skipif(
    not (CHECKOUT and shutil.which("chromium")), reason="needs a checkout of ComfyUI in COMFYUI_DIR, and chromium"
)

TEMPLATES = sorted((NODE_PACK / "example_workflows").glob("*.json"))
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def page(models, tmp_path_factory):
    browsers = pytest.importorskip("playwright.sync_api")
    flags = ["--cpu", "--bf16-unet", "--disable-dynamic-vram", "--disable-pinned-memory"]
    with (
        serving(tmp_path_factory.mktemp("page"), models, Path(__file__).with_name("probes.py"), flags, True) as server,
        browsers.sync_playwright() as playwright,
    ):
        server.request("/settings", {"Comfy.TutorialCompleted": True})
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, home = browser.new_page(viewport={"width": 1600, "height": 900}), f"http://127.0.0.1:{server.port}/"
        page.set_default_timeout(300_000)
        page.route(lambda url: not url.startswith(home), lambda route: route.abort())
        page.goto(home)
        page.wait_for_function("window.app?.vueAppReady && !!LiteGraph.registered_node_types.BitfoldSavePacked")
        page.locator("#splash-loader").wait_for(state="hidden")
        yield page
        browser.close()


def open_workflow(page, workflow):
    page.evaluate("workflow => app.loadGraphData(workflow).then(() => {})", workflow)


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_template_opens_with_every_node_and_link(page, path, tmp_path):
    workflow = json.loads(path.read_text())
    open_workflow(page, workflow)
    prompt = page.evaluate("app.graphToPrompt().then(made => made.output)")
    page.screenshot(path=tmp_path / "page.png")
    assert {int(key) for key in prompt} == {node["id"] for node in workflow["nodes"] if node["type"] != "MarkdownNote"}
    links = [value for node in prompt.values() for value in node["inputs"].values() if isinstance(value, list)]
    assert sorted(links) == sorted([str(source), output] for _, source, output, *_ in workflow["links"])


def test_the_nodes_show_what_they_did_as_plain_text(page, tmp_path):
    workflow = json.loads((NODE_PACK / "example_workflows/Save a packed model.json").read_text())
    loader, saver, _ = workflow["nodes"]
    loader["widgets_values"][0], loader["properties"] = "flux.safetensors", {}
    saver["widgets_values"][0] = "<b>mine"
    open_workflow(page, workflow)
    before = page.evaluate("app.graphToPrompt().then(made => made.output)")
    page.evaluate("app.queuePrompt(0).then(() => {})")
    page.locator(".bitfold-status").nth(1).wait_for()
    page.screenshot(path=tmp_path / "page.png")
    loaded, saved = sorted(box.input_value() for box in page.locator(".bitfold-status").all())
    assert loaded.startswith("Packed: 5.") and "<b>mine_00001_.safetensors (5." in saved
    assert page.evaluate("app.graphToPrompt().then(made => made.output)") == before
    assert page.evaluate("app.graph.serialize().nodes[0].widgets_values") == loader["widgets_values"]


def test_the_templates_list_shows_each_title_and_thumbnail(page, tmp_path):
    page.evaluate("app.extensionManager.command.execute('Comfy.BrowseTemplates').then(() => {})")
    page.get_by_role("dialog").get_by_text("bitfold", exact=True).first.click()
    for path in TEMPLATES:
        thumbnail = page.get_by_role("img", name=path.stem).first
        page.wait_for_function("image => image.naturalWidth > 0", arg=thumbnail.element_handle())
        assert page.get_by_text(path.stem).first.is_visible()
    page.screenshot(path=tmp_path / "page.png")
