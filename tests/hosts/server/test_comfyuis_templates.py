"""With the switch on, each open-weights template that ComfyUI ships validates as it does without."""

import json
import os
from importlib.resources import files

import pytest
from screens import read, served
from workflow import write_small

from trt_builder.hosts.comfyui.switch.prompts import INSERTED

if "TEST_TEMPLATES" not in os.environ:
    pytest.skip("`make test-templates` runs these.", allow_module_level=True)

FOLDER = files("comfyui_workflow_templates_json") / "templates"
LISTED = [each for group in read(FOLDER / "index.json") for each in group["templates"]]
NAMES = sorted({each["name"] for each in LISTED if each.get("openSource", not each["name"].startswith("api_"))})
RUN_A_MODEL = {"KSampler", "KSamplerAdvanced", "SamplerCustom", "CFGGuider", "BasicGuider", "DualCFGGuider"}
RUN_A_VAE = {"VAEDecode", "VAEDecodeTiled", "VAEEncode", "VAEDecodeAudio"}


@pytest.fixture(scope="module")
def server(comfyui_root, chromium, tmp_path_factory):
    base = tmp_path_factory.mktemp("templates")
    with served(comfyui_root, base, write_small(base / "small.safetensors")) as server:
        server.ask("/trt_builder/switch/on", {})
        yield server


@pytest.mark.parametrize("name", NAMES)
def test_each_sampler_and_vae_gets_a_loader_and_nothing_else_changes(server, page, name):
    script = """async template => {
        app.graph.clear();
        app.graph.configure(template);
        return JSON.stringify(await app.graphToPrompt());
    }"""
    sent = json.loads(page.evaluate(script, read(FOLDER / f"{name}.json")))
    request = {"prompt": sent["output"], "extra_data": {"extra_pnginfo": {"workflow": sent["workflow"]}}}
    answer = server.ask("/tests/validate", request)
    prompt, known = answer["prompt"], {x for x, node in sent["output"].items() if node.get("class_type")}
    assert answer["errors_after"] == answer["errors_before"] and answer["saved"] == sent["output"]
    for node in (prompt[each] for each in known):
        for kinds, key, kind in ((RUN_A_MODEL, "model", "MODEL"), (RUN_A_VAE, "vae", "VAE")):
            if node["class_type"] in kinds and (link := node["inputs"].get(key)):
                source = prompt.get(link[0], {}).get("class_type")
                assert source == INSERTED[kind] or link[0] not in known, f"{node['class_type']} from {source}"
