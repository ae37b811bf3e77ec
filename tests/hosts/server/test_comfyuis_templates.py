"""With the switch on, each open-weights template that ComfyUI ships validates as without, and the most used run."""

import json
import os
import re
from importlib.resources import files

import pytest
import torch
from comfy_server import add_seeded_loaders
from machine import LATENT_TOLERANCE, wait_until
from screens import read, served
from workflow import write_small

from trt_builder.hosts.comfyui.switch.prompts import INSERTED
from trt_builder.models.accuracy import relative_error

if "TEST_TEMPLATES" not in os.environ:
    pytest.skip("`make test-templates` runs these.", allow_module_level=True)

FOLDER = files("comfyui_workflow_templates_json") / "templates"
LISTED = [each for group in read(FOLDER / "index.json") for each in group["templates"]]
NAMES = sorted({each["name"] for each in LISTED if each.get("openSource", not each["name"].startswith("api_"))})
MOST_USED = sorted(NAMES, key=lambda name: -max(x.get("usage", 0) for x in LISTED if x["name"] == name))[:15]
SMALL = {"width": 64, "height": 64, "steps": 2, "length": 9, "frames_number": 9, "megapixels": 0.01}
RUN_A_MODEL = {"KSampler", "KSamplerAdvanced", "SamplerCustom", "CFGGuider", "BasicGuider", "DualCFGGuider"}
RUN_A_VAE = {"VAEDecode", "VAEDecodeTiled", "VAEEncode", "VAEDecodeAudio"}


@pytest.fixture(scope="module")
def server(comfyui_root, chromium, tmp_path_factory):
    base = tmp_path_factory.mktemp("templates")
    with pytest.MonkeyPatch.context() as patch:
        add_seeded_loaders(base, patch)
        with served(comfyui_root, base, write_small(base / "small.safetensors")) as server:
            server.ask("/trt_builder/switch/on", {})
            yield server


def as_sent(page, name):
    script = """async template => {
        app.graph.clear();
        app.graph.configure(template);
        return JSON.stringify(await app.graphToPrompt());
    }"""
    return json.loads(page.evaluate(script, read(FOLDER / f"{name}.json")))


@pytest.mark.parametrize("name", NAMES)
def test_each_sampler_and_vae_gets_a_loader_and_nothing_else_changes(server, page, name):
    sent = as_sent(page, name)
    request = {"prompt": sent["output"], "extra_data": {"extra_pnginfo": {"workflow": sent["workflow"]}}}
    answer = server.ask("/tests/validate", request)
    prompt, known = answer["prompt"], {x for x, node in sent["output"].items() if node.get("class_type")}
    assert answer["errors_after"] == answer["errors_before"] and answer["saved"] == sent["output"]
    for node in (prompt[each] for each in known):
        for kinds, key, kind in ((RUN_A_MODEL, "model", "MODEL"), (RUN_A_VAE, "vae", "VAE")):
            if node["class_type"] in kinds and (link := node["inputs"].get(key)):
                source = prompt.get(link[0], {}).get("class_type")
                assert source == INSERTED[kind] or link[0] not in known, f"{node['class_type']} from {source}"


def made_small(prompt, known):
    """The same graph with seeded loaders, at a small size, and with the decoders' values in place of saved files."""
    nodes = {}
    for name, node in prompt.items():
        kind, inputs = node["class_type"], node["inputs"]
        if f"Seeded{kind}" in known:
            file = next((x for x in inputs.values() if isinstance(x, str)), "")
            kind, inputs = f"Seeded{kind}", {"file": file} | {x: inputs[x] for x in ("model", "clip") if x in inputs}
        elif kind.startswith("TextGenerate"):  # Seeded weights would write noise, for a thousand steps.
            kind, inputs = "PrimitiveString", {"value": "A lighthouse at dusk"}
        elif "VAE" in kind and "Decode" in kind:
            nodes[f"values {name}"] = {"class_type": "ShowValues", "inputs": {"decoded": [name, 0]}}
        halfway = {key: 1 for key in ("start_at_step", "end_at_step") if isinstance(inputs.get(key), list)}
        small = {key: SMALL[key] for key in inputs.keys() & SMALL.keys()} | halfway
        small |= {"end_at_step": 2} if "start_at_step" in halfway else {}
        if not (known[kind]["output_node"] and re.match("Save|Preview(?!Any)|ImageCompare", kind)):
            nodes[name] = {"class_type": kind, "inputs": inputs | small}
    return nodes


@pytest.mark.parametrize("name", MOST_USED)
def test_the_most_used_give_stocks_results_from_engines(server, page, name):
    def run(switch):
        server.ask(f"/trt_builder/switch/{switch}", {})
        outputs = server.run(prompt)["outputs"]
        return {node: torch.tensor(each["values"]) for node, each in outputs.items() if "values" in each}

    def builds():
        return {job["id"]: job["state"] for job in server.ask("/trt_builder/status")["jobs"]}

    sent, known = as_sent(page, name)["output"], server.ask("/object_info")
    if absent := [key for key, node in sent.items() if node.get("class_type") not in known]:
        pytest.skip(f"THIS COMFYUI LACKS THE NODES {absent} of {name}, so that was not run.")
    prompt = made_small(sent, known)
    expected = run("off")
    for _ in range(4):  # A loader orders no more than four builds at once.
        earlier, actual = builds(), run("on")
        errors = {name: relative_error(actual[name], values) for name, values in expected.items()}
        assert max(errors.values()) < 20 * LATENT_TOLERANCE, errors
        if builds().keys() <= earlier.keys():  # A build may have started and ended within a long run.
            break
        wait_until(lambda: {"queued", "running"}.isdisjoint(builds().values()), 900, pause=1)
    last = server.ask("/trt_builder/status")["last_run"]
    assert last["ran_on"]["sampling"] == ["engine"] and all("engine" in each for each in last["ran_on"].values()), last
