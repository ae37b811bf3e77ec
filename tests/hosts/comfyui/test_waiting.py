"""The UNet loader's `wait`, and a Build node that builds nothing."""

from types import SimpleNamespace

import pytest
from machine import LATENT_TOLERANCE, assert_ran_on_plans
from small_models import FLUX, assert_same
from workflow import loader, node, report, sample

from trt_builder.core.errors import BuildFailed
from trt_builder.core.reasons import Code
from trt_builder.models.accuracy import relative_error


def test_a_unets_first_image_runs_on_the_engine_that_it_has_ordered(model):
    fast = loader(model, "build in background", wait=True)
    assert relative_error(sample(fast, width=136, height=40), sample(model, width=136, height=40)) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))


def test_a_transformers_does_too(own_store):
    model = FLUX.load()
    assert_same(FLUX.sample, loader(model, "build in background", wait=True), model)


@pytest.fixture
def failing(own_store, monkeypatch):
    def fail(*_):
        raise BuildFailed("The disk is gone.")

    monkeypatch.setattr("trt_builder.service.jobs.run_child", fail)


def test_if_the_build_fails_the_image_is_pytorchs(model, failing):
    fast = loader(model, "build in background", wait=True)
    assert relative_error(sample(fast), sample(model)) < LATENT_TOLERANCE
    assert Code.BUILD_FAILED in report(fast).codes and not report(fast).engines


def test_a_build_node_that_builds_nothing_says_so_and_fails_a_prompt_that_does_no_more(
    model, failing, monkeypatch, caplog
):
    prompt, outputs = {"5": {"class_type": "BuildTRTEngine"}, "6": {"class_type": "SaveImage"}}, ["5", "6"]
    queue = SimpleNamespace(currently_running={0: (0, "id", prompt, {}, outputs, {})})
    monkeypatch.setattr("trt_builder.hosts.comfyui.running.server", lambda: SimpleNamespace(prompt_queue=queue))
    given = node("BuildTRTEngine").run(model=model, wait=True, node_id="5")
    assert given["result"] == (model, "auto") and "The disk is gone" in given["ui"]["text"][0]
    assert given["ui"]["text"][0] in caplog.text
    outputs.pop()
    with pytest.raises(BuildFailed, match="The disk is gone"):
        node("BuildTRTEngine").run(model=model, wait=True, node_id="5")
