"""The nodes and the panel say what holds now. The tests follow each other, on one server and one page."""

import getpass
import re
from contextlib import ExitStack

import pytest
from browser import screenshot
from machine import wait_until
from screens import (
    BUILD,
    LOADER,
    delete,
    front_end,
    on_node,
    open_workflow,
    run,
    says,
    served,
    set_widget,
    switch_to,
    wait_until_loaded,
)
from workflow import write_small

READY, ON_THE_ENGINE = "is ready", "% on the engine"


class Restartable:
    def __init__(self, root, base):
        self._arguments, self.stack = (root, base, write_small(base / "small.safetensors")), ExitStack()
        self.now = self.stack.enter_context(served(*self._arguments))

    def __getattr__(self, name):
        return getattr(self.now, name)

    def start_again(self):
        self.now = self.stack.enter_context(served(*self._arguments, self.now.port))


@pytest.fixture(scope="module")
def server(comfyui_root, chromium, tmp_path_factory):
    server = Restartable(comfyui_root, tmp_path_factory.mktemp("screens"))
    with server.stack:
        yield server


@pytest.fixture(scope="module")
def page(server, chromium):
    with front_end(chromium, server) as page:
        open_workflow(page, "first", build={"wait": True}, loader={})
        assert run(page, server) == "success"
        yield page


def engine_card(page, size="64 x 64"):
    return page.locator(".trt-engine", has_text=f"{size} px")


def test_the_build_nodes_engine_connects_to_the_loader(server, page):
    script = """([from, to]) => {
        const [build, loader] = [from, to].map(type => app.graph.nodes.find(node => node.type == type));
        const link = build.connect(1, loader, loader.inputs.findIndex(input => input.name == 'engine'));
        const shown = build.widgets.filter(each => each.name != 'status' && build.isWidgetVisible(each));
        return [Boolean(link), shown.length];
    }"""
    connected, inputs_shown = page.evaluate(script, [BUILD, LOADER])
    assert connected and inputs_shown <= 6 and run(page, server) == "success"
    assert re.fullmatch(r"\d+% on the engine(\n.*)?", says(page, LOADER, ON_THE_ENGINE))
    page.evaluate(f"app.graph.nodes.find(node => node.type == '{BUILD}').disconnectOutput(1)")


def test_measuring_and_the_report(server, page):
    for _ in range(2):  # The second has nothing to load.
        assert run(page, server) == "success"
    image = page.locator(".trt-network", has_text=ON_THE_ENGINE)
    assert image.locator(".trt-bar .trt-engine-time").bounding_box()["width"] > 50
    screenshot(page, "ran")
    page.get_by_role("button", name="Measure on this card").click()
    image.get_by_text("The results differ by").wait_for()
    measured = server.ask("/trt_builder/status")["last_image"]["measured"]
    assert measured["error"] < 0.03
    last = server.ask("/trt_builder/status")["last_run"]
    page.locator(".trt-last-run > h4", has_text=last["headline"]).wait_for()
    if last["speedup"]:  # On a busy machine, the run may have been too slow to tell.
        wait = sum(last["seconds"].values())
        assert last["speedup"] == pytest.approx(1 + last["saved"] / wait)
        assert says(page, LOADER, " · ").startswith(f"Whole run {last['headline'].partition(' · ')[2]} · ")
    screenshot(page, "measured")
    page.get_by_role("button", name="Copy report").click()
    page.locator(".p-toast", has_text="The report is").wait_for()
    text = page.locator(".trt-report").input_value()
    assert all(fact in text for fact in ("A small build", "Store: <store>", measured["text"], "Engine sd1-64x64"))
    assert "/" not in text.replace("nvidia.com/drivers", "") and getpass.getuser() not in text


def test_what_ran_is_shown_after_an_undo_and_a_reload(server, page):
    page.evaluate("app.extensionManager.command.execute('Comfy.Undo')")
    says(page, LOADER, ON_THE_ENGINE)
    page.reload()
    wait_until_loaded(page)
    says(page, BUILD, READY)
    assert run(page, server) == "success"
    says(page, LOADER, ON_THE_ENGINE)


def test_a_loader_that_is_off_or_was_not_used_says_so(server, page):
    on_node(page, LOADER, "node.mode = 4")
    assert says(page, LOADER, "Off") == "Off: this node is bypassed." and run(page, server) == "success"
    page.locator(".trt-network").wait_for(state="detached")
    on_node(page, LOADER, "node.mode = 0")
    assert says(page, LOADER, "did not use") == "The last run did not use this node."
    assert run(page, server) == "success" and says(page, LOADER, ON_THE_ENGINE)
    open_workflow(page, "nested", loader={})
    on_node(page, LOADER, "window.outer = app.graph.convertToSubgraph(new Set([node])).node; outer.mode = 4")
    inner = "outer.subgraph.nodes[0].widgets.find(each => each.name == 'status').element.dataset.text"
    page.wait_for_function(f"{inner} == 'Off: its subgraph is bypassed.'", polling=200, timeout=30_000)
    switch_to(page, "first")


def test_each_node_of_the_pack_has_its_text(server, page):
    nodes = server.ask("/object_info").values()
    ours = [x["name"] for x in nodes if x["category"] == "TensorRT" and not x.get("dev_only")]
    script = "kind => LiteGraph.createNode(kind).widgets.some(each => each.name == 'status')"
    assert len(ours) > 3 and all(page.evaluate(script, kind) for kind in ours)


def test_a_wrong_range_shows_on_the_node_until_it_is_mended(server, page):
    for max_width, outcome, text in [(48, "error", "max_width 48 is below width 64"), (0, "success", READY)]:
        set_widget(page, BUILD, "max_width", max_width)
        assert run(page, server) == outcome
        says(page, BUILD, text)
        page.keyboard.press("Escape")


def test_a_damaged_engine_is_shown_so_and_its_card_shows_its_rebuild(server, page):
    plan = next(server.base.glob("models/tensorrt/plans/*.plan"))
    for spoil, problem in [(lambda: plan.write_bytes(b"short"), "is damaged"), (plan.unlink, "cannot be read")]:
        spoil()
        engine_card(page).get_by_text(problem).wait_for()
    says(page, BUILD, "is damaged")
    engine_card(page).get_by_role("button", name="Rebuild").click()
    engine_card(page).locator("progress").wait_for()
    screenshot(page, "rebuilding")
    delete(page, engine_card(page))


def test_a_deleted_engine_is_missed_and_built_again(server, page):
    set_widget(page, BUILD, "backend", "torch")  # It exports nothing, and so is quick.
    assert run(page, server) == "success"
    assert "Suits this machine" in (card := engine_card(page).inner_text()) and "error" not in card
    engine_card(page).get_by_role("button", name="Tune now").click()
    engine_card(page).get_by_text("Tuning").first.wait_for()
    set_widget(page, LOADER, "engine", name := engine_card(page).locator("h4").first.inner_text())
    assert run(page, server) == "success"
    delete(page, engine_card(page))
    says(page, BUILD, "has been deleted")
    says(page, LOADER, f"Engine {name} has been deleted")
    set_widget(page, LOADER, "engine", "auto")
    assert run(page, server) == "success"
    says(page, BUILD, READY)
    assert "deleted" not in says(page, LOADER, ON_THE_ENGINE)


def test_builds_stay_with_their_workflow_and_a_cancelled_one_is_tried_again(server, page):
    for name, side in (("second", 72), ("third", 80)):
        open_workflow(page, name, side=side, build={})
        says(page, BUILD, "Run the workflow to build an engine")
        assert run(page, server) == "success"
    page.locator(".trt-job", has_text="Build sd1-80x80").get_by_role("button", name="Cancel").click()
    says(page, BUILD, "was cancelled")
    assert not page.locator(".trt-job .trt-problem").count()
    switch_to(page, "first")
    assert "64x64" in says(page, BUILD, READY)
    switch_to(page, "third")
    assert run(page, server) == "success"
    assert "80x80" in says(page, BUILD, "Building") and "cancelled" not in says(page, BUILD, "Building")


def test_a_failed_build_shows_all_of_its_advice_also_on_a_linked_loader_and_has_a_retry(server, page):
    page.locator(".trt-job", has_text="Build sd1-80x80").get_by_role("button", name="Cancel").click()
    wait_until(lambda: all(job["state"] != "running" for job in server.ask("/trt_builder/status")["jobs"]))
    open_workflow(page, "linked", side=56, build={"backend": "torch"}, loader={"when_no_engine_fits": "use PyTorch"})
    on_node(page, LOADER, "node.getInputNode(0).connect(1, node, node.inputs.findIndex(x => x.name == 'engine'))")
    assert run(page, server) == "success"
    job = page.locator(".trt-job", has_text="Build sd1-56x56")
    job.get_by_role("button", name="Cancel").click()
    assert says(page, LOADER, "was cancelled").endswith("Run the workflow to build it again.")
    (work := server.base / "models/tensorrt/work").rename(aside := work.with_name("aside"))
    work.touch()
    job.get_by_role("button", name="Retry").click()
    assert says(page, BUILD, "cannot be written").endswith("Run the workflow to build it again.")
    on_node(
        page, BUILD, "window.box = node.widgets.find(x => x.name == 'status').element; app.canvas.centerOnNode(node)"
    )
    page.wait_for_function("box.clientHeight > 90 && box.scrollHeight <= box.clientHeight", polling=200, timeout=30_000)
    screenshot(page, "failed")
    work.unlink()
    aside.rename(work)
    job.get_by_role("button", name="Retry").click()
    says(page, BUILD, READY)
    switch_to(page, "third")


def test_finished_jobs_lie_below_the_engines_and_can_be_cleared(page):
    finished = page.locator("section", has_text="Finished jobs").last
    assert finished.bounding_box()["y"] > engine_card(page).bounding_box()["y"]
    finished.get_by_role("button", name="Clear").click()
    page.locator(".trt-job", has_text="Build sd1-64x64").first.wait_for(state="detached")


def test_no_build_outlives_a_restart(server, page):
    set_widget(page, BUILD, "width", 88)
    assert run(page, server) == "success"
    says(page, BUILD, "Building sd1-88x80")
    server.stack.close()
    says(page, BUILD, "does not answer")
    server.start_again()
    says(page, BUILD, "Run the workflow to build an engine")
