"""ComfyUI's front end as a user works it."""

import json
from contextlib import contextmanager

from browser import opened
from comfy_server import serve, workflow

from trt_builder.hosts.comfyui.headless import PACK

TEMPLATES = sorted((PACK / "workflows").glob("*.json"))
(WITH_THE_BUILD_NODE,) = (path for path in TEMPLATES if "with the Build node" in path.stem)
SETTINGS = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "LiteGraph.Canvas.MaximumFps": 2}
_NODE = "app.graph.nodes.find(node => node.type == '%s')"
BUILD, LOADER = "BuildTRTEngine", "TensorRTUNetLoader"


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


@contextmanager
def served(root, base, checkpoint, port=None):
    with serve(root, base, checkpoint, with_pack=True, port=port) as server:
        server.ask("/settings", SETTINGS)
        yield server


@contextmanager
def front_end(chromium, server):
    with opened(chromium, server.url) as page:
        wait_until_loaded(page)
        yield page


def wait_until_loaded(page):
    page.wait_for_function("window.app?.vueAppReady && app.graph.nodes.length > 0")
    if not page.locator(".trt-panel").is_visible():
        page.get_by_role("button", name="TRT Builder's jobs and engines").click()


def open_workflow(page, name, **request):
    """In a tab of its own. Its nodes are numbered, so those of two tabs have the same ids."""
    nodes = workflow(**request)
    ids = {old: str(at + 1) for at, old in enumerate(nodes)}
    for node in nodes.values():
        node["inputs"] = {key: [ids[x[0]], x[1]] if type(x) is list else x for key, x in node["inputs"].items()}
    script = """async ([nodes, name]) => {
        await app.loadApiJson(nodes, name);
        app.graph.id = crypto.randomUUID(); // As each has that is opened from a workflow's file.
        app.graph.nodes.find(node => node.type == 'KSampler').widgets[1].value = 'increment';
        app.extensionManager.workflow.activeWorkflow.changeTracker.reset(app.graph.serialize());
    }"""
    page.evaluate(script, [{ids[old]: node for old, node in nodes.items()}, name])


def switch_to(page, name):
    page.locator(".workflow-tab", has_text=name).click()
    page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename == name", arg=name)


def on_node(page, kind, script):
    """Runs a script in which `node` is the first of a kind."""
    return page.evaluate(f"() => {{ const node = {_NODE % kind}; {script} }}")


def set_widget(page, kind, name, value):
    page.evaluate(f"([name, x]) => {_NODE % kind}.widgets.find(each => each.name == name).value = x", [name, value])


def run(page, server):
    """Presses Run, and gives how that has ended."""
    with page.expect_response(lambda response: response.url.endswith("/prompt") and response.request.post_data) as sent:
        page.evaluate("app.queuePrompt(0)")
    return server.result(sent.value.json()["prompt_id"])["status"]["status_str"]


def says(page, kind, text):
    """Waits until the node shows `text`, and gives all that it shows."""
    shown = f"{_NODE % kind}?.widgets.find(each => each.name == 'status').element.dataset.text"
    page.wait_for_function(f"text => {shown}?.includes(text)", arg=text, polling=200, timeout=90_000)
    return page.evaluate(shown)


def delete(page, card):
    card.get_by_role("button", name="Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    card.wait_for(state="detached")
