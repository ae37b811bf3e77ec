"""The switch, from the API and in the browser. The tests follow each other, on one server."""

import json

import pytest
import torch
from browser import screenshot
from comfy_server import serve, workflow
from machine import LATENT_TOLERANCE, wait_until
from safetensors import safe_open
from screens import LOADER, open_workflow, run, served
from workflow import write_small

from trt_builder.hosts.comfyui.switch.prompts import INSERTED
from trt_builder.models.accuracy import relative_error

NAME = "Speed up every workflow"


@pytest.fixture(scope="module")
def checkpoint(comfyui_root, tmp_path_factory):
    return write_small(tmp_path_factory.mktemp("switch") / "small.safetensors")


@pytest.fixture(scope="module")
def server(comfyui_root, checkpoint):
    with served(comfyui_root, checkpoint.parent, checkpoint) as server:
        yield server


def latent(result):
    return torch.tensor(result["outputs"]["show"]["latent"])


def inserted(result):
    return [node["class_type"] for node in result["prompt"][2].values() if node["class_type"] in INSERTED.values()]


def status(server):
    return server.ask("/trt_builder/status")


def on_the_engine(server):
    return status(server)["last_image"]["details"].startswith("Engine")


def last_run(server):
    return [*server.ask("/history").values()][-1]


def with_a_custom_sampler(seed):
    nodes, model = workflow(seed=seed), ["patched", 0]
    more = {
        "patched": ("RescaleCFG", {"model": ["checkpoint", 0], "multiplier": 0.7}),
        "guider": ("CFGGuider", {"model": model, "positive": ["positive", 0], "negative": ["negative", 0], "cfg": 7.0}),
        "sigmas": ("BasicScheduler", {"model": model, "scheduler": "normal", "steps": 4, "denoise": 1.0}),
        "method": ("KSamplerSelect", {"sampler_name": "heun"}),
        "noise": ("RandomNoise", {"noise_seed": seed}),
    }
    links = {name: [name, 0] for name in ("noise", "guider", "sigmas")} | {"sampler": ["method", 0]}
    more["sampler"] = "SamplerCustomAdvanced", links | {"latent_image": ["empty", 0]}
    return nodes | {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in more.items()}


def test_it_is_off_until_the_panels_offer_is_taken_and_then_stocks_latents_come_from_engines(server, page):
    prompts = workflow(seed=2), with_a_custom_sampler(3)
    expected = [server.run(prompt) for prompt in prompts]
    assert not any(map(inserted, expected)) and status(server)["last_image"] is None
    assert status(server)["last_run"]["ran_on"] == {"sampling": ["PyTorch"]}
    page.locator(".trt-offer").get_by_role("button", name="Turn it on").click()
    page.locator(".trt-offer").wait_for(state="hidden")
    assert inserted(server.run(workflow())) == [INSERTED["MODEL"]] and not on_the_engine(server)
    page.locator(".trt-network", has_text="SD 1: Ran in PyTorch").locator("p", has_text="engine is").wait_for()
    wait_until(lambda: server.ask("/trt_builder/engines")["engines"], 300)
    for prompt, stocks in zip(prompts, expected, strict=True):
        assert relative_error(latent(server.run(prompt)), latent(stocks)) < LATENT_TOLERANCE and on_the_engine(server)


def test_the_panel_shows_where_the_last_runs_time_went(server, page):
    messages = dict(server.run(with_a_custom_sampler(7))["status"]["messages"])
    wait = (messages["execution_success"]["timestamp"] - messages["execution_start"]["timestamp"]) / 1000
    last = status(server)["last_run"]
    assert last["ran_on"] == {"sampling": ["engine"]} and last["seconds"]["decoding"] == 0
    assert 0 < last["seconds"]["sampling"] < sum(last["seconds"].values()) <= wait + 0.002
    page.locator(".trt-last-run", has_text=f"Sampling {last['seconds']['sampling']:.2f} s (engine)").wait_for()
    screenshot(page, "last_run")


def test_results_come_from_the_hosts_cache_also_under_other_ids(server):
    server.run(prompt := workflow(seed=4))
    renamed = json.loads(json.dumps(prompt).replace('"checkpoint"', '"7:3"'))
    assert "sampler" in dict(server.run(renamed)["status"]["messages"])["execution_cached"]["nodes"]


def test_what_is_saved_has_the_prompt_as_it_came_and_one_from_the_history_runs_again(server):
    saving = {"class_type": "SaveLatent", "inputs": {"samples": ["sampler", 0], "filename_prefix": "saved"}}
    result = server.run(prompt := workflow(seed=5) | {"save": saving})
    (path,) = server.base.glob("output/saved*.latent")
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["prompt"]) == prompt
    assert inserted(server.run(result["prompt"][2])) == inserted(result) == [INSERTED["MODEL"]]


def test_a_loader_that_the_user_has_placed_keeps_its_settings(server):
    before = status(server)["jobs"]
    server.run(workflow(side=72, loader={"when_no_engine_fits": "use PyTorch"}))
    now = status(server)
    assert now["jobs"] == before and now["nodes"]["loader"].startswith("Ran in PyTorch")


def test_a_vae_gets_a_loader_and_one_that_is_missing_fails_as_in_stock(server):
    decode = {"class_type": "VAEDecode", "inputs": {"samples": ["sampler", 0], "vae": ["checkpoint", 2]}}
    prompt = workflow() | {
        "decode": decode,
        "show": {"class_type": "PreviewImage", "inputs": {"images": ["decode", 0]}},
    }
    result = server.result(server.queue(prompt))
    assert sorted(inserted(result)) == [INSERTED["MODEL"], INSERTED["VAE"]]
    assert dict(result["status"]["messages"])["execution_error"]["node_id"] == "decode"
    assert not status(server)["last_run"]["seconds"]


@pytest.mark.parametrize("inside", [[], [LOADER], ["CheckpointLoaderSimple"], [LOADER, "KSampler"]], ids=str)
def test_a_bypassed_loader_leaves_its_model_out_also_across_subgraphs(server, page, inside):
    open_workflow(page, f"bypassed {len(inside)} {inside[:1]}", loader={})
    script = """([loader, inside]) => {
        app.graph.nodes.find(node => node.type == loader).mode = 4;
        if (inside.length) app.graph.convertToSubgraph(new Set(app.graph.nodes.filter(x => inside.includes(x.type))));
    }"""
    page.evaluate(script, [LOADER, inside])
    assert run(page, server) == "success" and not inserted(last_run(server))


def test_a_workflow_from_the_browser_and_the_checkbox_in_comfyuis_settings(server, page):
    open_workflow(page, "plain", seed=6)
    assert run(page, server) == "success" and inserted(last_run(server)) and on_the_engine(server)
    page.evaluate("app.extensionManager.command.execute('Comfy.ShowSettingsDialog')")
    page.get_by_role("dialog").get_by_text("TRT Builder", exact=True).first.click()
    page.get_by_role("dialog").get_by_role("checkbox", name=NAME, checked=True).click()
    page.keyboard.press("Escape")
    page.locator(".trt-panel").get_by_role("checkbox", name=NAME, checked=False).wait_for()
    assert run(page, server) == "success" and not inserted(last_run(server))
    assert status(server)["switch"] == {"on": False, "chosen": True, "fixed": ""}


def test_a_server_is_switched_on_by_its_environment(comfyui_root, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("TRT_BUILDER_ALWAYS", "1")
    with serve(comfyui_root, tmp_path, checkpoint, with_pack=True) as server:
        assert inserted(server.run(workflow())) and status(server)["jobs"]
        with pytest.raises(AssertionError, match="TRT_BUILDER_ALWAYS has turned it on"):
            server.ask("/trt_builder/switch/off", {})
