"""Forge Neo's transformers, through its own loader and sampling function, in its own Python."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from machine import LATENT_TOLERANCE, VISIBLE
from webui_server import python_of

from trt_builder.hosts.webui.installs import find_install
from trt_builder.models.accuracy import LATENT_LIMIT
from trt_builder.weights.formats.gguf import TYPES


@pytest.fixture(scope="module")
def neo():
    """Gives a case's result: see `in_neo.py`."""
    root = find_install("neo") or pytest.skip("NEO IS ABSENT, so its tests did not run. Set FORGE_NEO_PATH.")
    command, pipes = [python_of(root), Path(__file__).with_name("in_neo.py"), root], subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipes, stdout=pipes, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    ) as child:

        def ask(case):
            print(json.dumps(case), file=child.stdin, flush=True)
            answer = json.loads(child.stdout.readline())
            assert not isinstance(answer, str), answer
            return answer

        yield ask


def assert_on_plans(image, tolerance=LATENT_TOLERANCE, but=()):
    assert image["calls"] and not (image["pytorch"] or image["left_out"]), image["said"]
    assert image["codes"] == sorted(but) and image["error"] < tolerance, image


@pytest.mark.parametrize("arch", ["flux", "klein", "wan", "qwen", "zimage", "krea2"])
def test_all_of_the_blocks_work_runs_on_plans_at_any_size(neo, arch):
    first, other = neo({"arch": arch, "images": [{}, {"side": 12, "tokens": 40}]})
    for image in (first, other):
        assert_on_plans(image)
        assert not image["eager"]
    assert first["engines"] == other["engines"]


FILES = {
    "scaled FP8": ({"file": "fp8"}, LATENT_TOLERANCE),
    "FP8 by the setting": ({"stored_as": "float8_e4m3fn"}, LATENT_TOLERANCE),
    "INT8": ({"file": "int8"}, LATENT_LIMIT),  # In float32, Neo rounds its inputs and plans do not.
    "GGUF": ({"file": "q4_k"}, max(LATENT_TOLERANCE, 1e-3)),  # Neo unpacks it in float16.
}


@pytest.mark.parametrize("name", FILES)
def test_a_quantised_model_keeps_its_products_on_plans_under_an_online_lora(neo, name):
    case, tolerance = FILES[name]
    plain, with_lora = neo({"arch": "wan", **case, "images": [{}, {"lora": 1.0}]})
    assert_on_plans(plain, tolerance)
    assert_on_plans(with_lora, tolerance, but=["HOOK"])
    assert with_lora["change"] > VISIBLE and with_lora["engines"] == plain["engines"]
    assert with_lora["plan_runs"] > plain["plan_runs"]


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_of_gguf_is_read_as_neo_does(neo, kind):
    assert neo(kind) == [0, 0]


def test_loras_come_and_go(neo):
    merged, in_part = {"lora": 1.0, "online": False}, {"lora": 1.0, "online": False, "patch": "offloaded"}
    images = neo({"arch": "flux", "images": [{"lora": 1.0}, {"lora": -2.0}, merged, in_part, {}]})
    for image, codes in zip(images, (["HOOK"], ["HOOK"], [], ["HOOK"], []), strict=True):
        assert_on_plans(image, but=codes)
    assert all(image["change"] > VISIBLE for image in images[:-1])


@pytest.mark.parametrize(("patch", "codes"), [("radial", ["FUNCTION_REPLACED"]), ("another attention", [])])
def test_another_attention_runs_between_the_plans(neo, patch, codes):
    before, patched, after = neo({"arch": "wan", "images": [{}, {"patch": patch}, {}]})
    assert_on_plans(patched, but=codes)
    assert_on_plans(after)
    assert patched["change"] > VISIBLE and before["error"] == after["error"]
