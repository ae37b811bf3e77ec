"""The panel and the templates, in headless Chromium on ComfyUI's real front end."""

import os
from urllib.parse import quote

import pytest
from browser import screenshot
from comfy_server import PACK_NAME, workflow
from machine import wait_until
from screens import TEMPLATES, WITH_THE_BUILD_NODE, delete, read, served
from workflow import write_small

MARKUP = "<img src=x onerror=window.injected=1>"
LOADERS_LIST = "app.graph.nodes.find(n => n.type == 'TensorRTUNetLoader').widgets[0].options.values"


def note_of(path):
    (note,) = (node["widgets_values"][0] for node in read(path)["nodes"] if node["type"] == "Note")
    return note


def needs_a_later_comfyui(path):
    return "needs ComfyUI" in note_of(path)


@pytest.fixture(scope="module")
def server(comfyui_root, chromium, tmp_path_factory):
    base = tmp_path_factory.mktemp("browser")
    # Each file lies where its download link puts it, so a wrong folder fails validation.
    models = [x for path in TEMPLATES for node in read(path)["nodes"] for x in node["properties"].get("models", ())]
    for file in (base / "input/example.png", *(base / "models" / x["directory"] / x["name"] for x in models)):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    with served(comfyui_root, base, write_small(base / "small.safetensors")) as server:
        yield server


def as_prompt(page, graph):
    page.evaluate("graph => app.loadGraphData(graph)", graph)
    return page.evaluate("async () => (await app.graphToPrompt()).output")


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=[pytest.mark.each_comfyui] if needs_a_later_comfyui(path) else []) for path in TEMPLATES],
    ids=lambda path: path.stem,
)
def test_a_template_opens_and_validates(server, page, path):
    assert path.stem in server.ask("/workflow_templates")[PACK_NAME]
    assert page.request.get(f"{server.url}/api/workflow_templates/{PACK_NAME}/{quote(path.stem)}.jpg").ok
    template = read(path)
    nodes = [node for node in template["nodes"] if node["type"] != "Note"]
    if needs_a_later_comfyui(path) and (absent := {node["type"] for node in nodes} - set(server.ask("/object_info"))):
        pytest.skip(f"THIS COMFYUI LACKS {', '.join(absent)}, so {path.stem} was not validated.")
    prompt = as_prompt(page, template)
    screenshot(page, path.stem)
    sources = {link: [str(node), slot] for link, node, slot, *_ in template["links"]}
    for node in nodes:
        inputs = prompt[str(node["id"])]["inputs"]
        links = {name: value for name, value in inputs.items() if isinstance(value, list)}
        assert links == {each["name"]: sources[each["link"]] for each in node["inputs"] if each["link"]}
        if node["type"].startswith(("TensorRT", "BuildTRT")):
            assert [value for name, value in inputs.items() if name not in links] == node["widgets_values"]
    answer = server.ask("/prompt", {"prompt": prompt})
    assert not answer["node_errors"]
    server.result(answer["prompt_id"])  # It ends at the first model, whose file is empty.


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_template_has_a_download_link_for_each_of_its_files(path):
    for node in read(path)["nodes"]:
        files = {x for x in node.get("widgets_values", ()) if str(x).endswith(".safetensors")}
        links = {each["name"]: each["url"].rpartition("/")[2] for each in node["properties"].get("models", ())}
        assert links == {name: name for name in files}


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_templates_note_agrees_with_its_wait(path):
    widgets = {node["type"]: node.get("widgets_values") for node in read(path)["nodes"]}
    waits = "BuildTRTEngine" in widgets and widgets["BuildTRTEngine"][3]
    note = note_of(path)
    assert ("first run waits" in note, "first run is in PyTorch" in note) == (waits, not waits)


def test_a_workflow_saved_without_the_last_inputs_opens_with_their_defaults(page):
    saved = read(WITH_THE_BUILD_NODE)
    ours = [node for node in saved["nodes"] if node["type"] in ("BuildTRTEngine", "TensorRTUNetLoader")]
    for node in ours:
        del node["widgets_values"][node["widgets_values"].index("default") :]
    prompt = as_prompt(page, saved)
    assert [prompt[str(node["id"])]["inputs"]["precision"] for node in ours] == ["default", "default"]
    assert prompt[str(ours[0]["id"])]["inputs"]["frames"] == 1


def test_building_cancelling_and_deleting_from_the_panel(server, page):
    as_prompt(page, read(WITH_THE_BUILD_NODE))
    assert page.evaluate(LOADERS_LIST) == ["auto"]
    for side in (64, 72):
        server.result(server.queue(workflow(side, build={})))
    kept, dropped = (page.locator(".trt-job", has_text=f"Build sd1-{side}x{side}") for side in (64, 72))
    dropped.get_by_role("button", name="Cancel").click()
    dropped.get_by_text("Cancelled").wait_for()
    kept.get_by_text("Log").click()
    kept.locator("pre", has_text="analysing the model").wait_for()
    kept.locator("p", has_text="is ready").wait_for()
    page.locator(".p-toast", has_text="is ready").wait_for()

    engine = page.locator(".trt-engine", has_text="Suits this machine")
    name, (manifest,) = (
        engine.locator("h4").first.inner_text(),
        server.base.glob("models/tensorrt/engines/*/manifest.json"),
    )
    assert all(fact in engine.inner_text() for fact in ("SD 1", "64 x 64 px", "MB", "not tuned"))
    assert name == manifest.parent.name and page.evaluate(LOADERS_LIST) == ["auto", name]

    label = page.evaluate(f"name => {LOADERS_LIST.replace('values', 'getOptionLabel')}(name)", name)
    assert label.startswith("64 x 64 px, batch up to 1") and label.endswith(name)

    delete(page, engine)
    assert page.evaluate(LOADERS_LIST) == ["auto"] and not list(server.base.glob("models/tensorrt/plans/*"))


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such name.")
def test_a_damaged_engine_with_markup_in_its_name_is_shown_as_text_and_can_be_deleted(server, page):
    folder = server.base / "models/tensorrt/engines" / MARKUP
    folder.mkdir(parents=True)
    (folder / "manifest.json").write_text("{")
    engine = page.locator(".trt-engine", has_text="Cannot be used here")
    assert engine.locator("h4").inner_text() == MARKUP and "damaged" in engine.inner_text()
    assert not engine.get_by_role("button", name="Rebuild").is_visible()
    delete(page, engine)
    assert not folder.exists() and page.evaluate("window.injected") is None


def test_the_set_up_is_checked_from_the_panel(page):
    page.get_by_role("button", name="Check the set-up").click()
    page.locator(".trt-finding", has_text="A small build: ok").wait_for()
    assert page.locator(".trt-finding", has_text="Card: ").is_visible()
    verdict, failed = page.locator(".trt-verdict").inner_text(), page.locator(".trt-finding .trt-problem").count()
    assert verdict.startswith("Not in order" if failed else "All is in order")
    page.locator(".trt-verdict").scroll_into_view_if_needed()
    screenshot(page, "check")


def test_the_loader_is_found_by_what_it_does(page):
    def opens():  # On a busy machine, the canvas may take a double click for two.
        page.mouse.dblclick(900, 130)
        page.wait_for_timeout(1000)
        return search.is_visible()

    search = page.get_by_role("dialog").locator("input").first
    wait_until(opens)
    for words in ("accelerate", "speed", "diffusion model"):
        search.fill(words)
        page.get_by_role("dialog").get_by_text("TensorRT UNet Loader").first.wait_for(timeout=20_000)
    search.fill("tensorrt")
    page.get_by_role("dialog").get_by_text("Build TRT Engine").first.wait_for(timeout=20_000)
    page.keyboard.press("Escape")


@pytest.mark.parametrize(
    "path",
    [
        "engines/..%2F..%2Fcheckpoints/delete",
        "engines/none/rebuild",
        "engines/none/tune",
        "jobs/1/cancel",
        "jobs/1/retry",
    ],
)
def test_routes_take_ids_and_nothing_else(server, path):
    with pytest.raises(AssertionError, match="There is no"):
        server.ask(f"/trt_builder/{path}", {})
    assert (server.base / "models/checkpoints/small.safetensors").exists()
