"""The nodes and the panel say what holds now. The tests follow each other, on one server and one page."""

import getpass
import re
from contextlib import ExitStack

import pytest
from browser import screenshot
from screens import (
    BUILD,
    LOADER,
    delete,
    front_end,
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
    assert re.fullmatch(r"(.*faster · )?\d+% on the engine( · saved .* s)?(\n.*)?", says(page, LOADER, ON_THE_ENGINE))
    page.evaluate(f"app.graph.nodes.find(node => node.type == '{BUILD}').disconnectOutput(1)")


def test_measuring_and_the_report(server, page):
    image = page.locator(".trt-last-image", has_text=ON_THE_ENGINE)
    assert image.locator(".trt-bar .trt-engine-time").bounding_box()["width"] > 50
    screenshot(page, "ran")
    page.get_by_role("button", name="Measure on this card").click()
    image.get_by_text("The results differ by").wait_for()
    measured = server.ask("/trt_builder/status")["last_image"]["measured"]
    assert measured["error"] < 0.03
    assert re.match("[\\d.]+x faster|As fast as|Took", says(page, LOADER, " · "))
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
