"""The pack in custom_nodes of a real ComfyUI server."""

import re

import pytest
import torch
from comfy_server import serve, workflow
from machine import BACKEND, LATENT_TOLERANCE, ON_GPU, wait_until
from screens import WITH_THE_BUILD_NODE, read
from workflow import write_small

from trt_builder.models.accuracy import relative_error

AGAINST_PYTORCH = r"Whole run ([\d.]+x faster|as fast as with PyTorch|took [\d.]+x as long)"


def latent(server, **request):
    return torch.tensor(server.run(workflow(**request))["outputs"]["show"]["latent"])


def status(server, node):
    return server.ask("/trt_builder/status")["nodes"].get(node, "")


@pytest.fixture(scope="module")
def checkpoint(comfyui_root, tmp_path_factory):
    return write_small(tmp_path_factory.mktemp("server") / "small.safetensors")


@pytest.fixture(scope="module")
def without_the_pack(comfyui_root, checkpoint, tmp_path_factory):
    with serve(comfyui_root, tmp_path_factory.mktemp("stock"), checkpoint, with_pack=False) as server:
        return {(side, seed): latent(server, side=side, seed=seed) for side, seed in [(64, 1), (96, 1), (96, 2)]}


@pytest.fixture(scope="module")
def server(comfyui_root, checkpoint, tmp_path_factory):
    with serve(comfyui_root, tmp_path_factory.mktemp("pack") / "Comfy UI (1)", checkpoint, with_pack=True) as server:
        yield server


@pytest.mark.each_comfyui
def test_build_load_and_sample_gives_the_latent_of_stock_comfyui(without_the_pack, server):
    actual = latent(server, build={"wait": True}, loader={"when_no_engine_fits": "stop with an error"})
    assert relative_error(actual, without_the_pack[64, 1]) < LATENT_TOLERANCE
    (manifest,) = server.base.glob(f"models/tensorrt/engines/sd1-64x64-{BACKEND}-*/manifest.json")
    details = server.ask("/trt_builder/status")["last_image"]["details"]
    assert details.startswith(f"Engine {manifest.parent.name}: 4 calls") and "PyTorch:" not in details
    assert relative_error(latent(server, loader={"engine": manifest.parent.name}), actual) < LATENT_TOLERANCE


@pytest.mark.skipif(not ON_GPU, reason="Only a GPU tunes.")
def test_the_nodes_and_the_list_follow_the_tuner(server):
    request = {"build": {"wait": True}, "loader": {}}
    latent(server, seed=3, **request)
    wait_until(lambda: all("is being tuned" in status(server, node) for node in request))
    wait_until(lambda: "Tuned: " in status(server, "build") and "tuned" not in status(server, "loader"), 600, 0.5)
    (engine,) = server.ask("/trt_builder/engines")["engines"]
    assert f"{engine['speedup']:.2f}x as fast" in status(server, "build") and not engine["problem"]
    latent(server, seed=4, **request)
    assert re.match(r"\d+% on the engine", status(server, "loader"))


@pytest.mark.skipif(not ON_GPU, reason="On the CPU, the browser's tests press these buttons.")
def test_a_race_shows_on_the_loader_and_in_the_report(server):
    for seed in (5, 6):
        latent(server, seed=seed, build={"wait": True}, loader={})
    measured, now = server.ask("/trt_builder/measure", {}), server.ask("/trt_builder/status")
    assert now["last_image"]["measured"] == measured and 0 < measured["error"] < LATENT_TOLERANCE
    assert re.match(AGAINST_PYTORCH, now["nodes"]["loader"])
    report = server.ask("/trt_builder/report", {})["text"]
    assert all(fact in report for fact in (measured["text"], "Engine sd1-64x64", torch.cuda.get_device_name()))
    assert str(server.base) not in report and "FAILED" not in report


def test_the_queue_renders_during_a_build_and_picks_the_engine_up(without_the_pack, server):
    request = {"side": 96, "build": {}, "loader": {}}
    assert relative_error(latent(server, **request), without_the_pack[96, 1]) < LATENT_TOLERANCE
    assert status(server, "loader").startswith("Ran in PyTorch") and "being built" in status(server, "loader")
    wait_until(lambda: "is ready" in status(server, "build"), 600)
    assert "The engine is ready" in status(server, "loader")
    assert relative_error(latent(server, seed=2, **request), without_the_pack[96, 2]) < LATENT_TOLERANCE
    assert "% on the engine" in status(server, "loader")
    lines = [line for line in (server.base / "server.log").read_text(encoding="utf-8").splitlines() if "TRT B" in line]
    *_, before, after = (line for line in lines if "from Run to the result" in line)
    assert "SD 1: Ran in PyTorch. An engine is being built" in before and "% on the engine" in after
    started, ended = (line for line in lines if "sd1-96x96" in line and "from Run" not in line)
    assert "has started" in started and "is ready" in ended and not any("in TensorRT" in line for line in lines)


def test_cancel_ends_a_build_that_the_queue_waits_for(server):
    prompt_id = server.queue(workflow(side=128, build={"wait": True}))
    wait_until(lambda: "Building sd1-128x128" in status(server, "build") and "%" in status(server, "build"))
    server.ask("/interrupt", {})
    assert server.result(prompt_id)["status"]["messages"][-1][0] == "execution_interrupted"
    assert "cancelled" in status(server, "build")
    assert not list(server.base.glob("models/tensorrt/engines/sd1-128x128-*"))
    assert not list(server.base.glob("models/tensorrt/work/*"))


def test_a_templates_widgets_are_the_nodes_defaults(server):
    template = read(WITH_THE_BUILD_NODE)
    widgets = {node["type"]: node["widgets_values"] for node in template["nodes"]}
    for name in ("BuildTRTEngine", "TensorRTUNetLoader"):
        inputs = server.ask(f"/object_info/{name}")[name]["input"]
        assert list(inputs["required"]) == ["model"]
        assert widgets[name] == [options["default"] for _, options in inputs["optional"].values()]
