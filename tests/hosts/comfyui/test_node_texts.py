"""What the loader says of its speed. Without a GPU, the tuner's figure is written into the engine."""

import re
import time

import pytest
from machine import copy_store, rewrite
from workflow import build, loader, node, sample

from trt_builder.hosts.comfyui.panel import actions, benchmark, node_texts
from trt_builder.hosts.comfyui.panel.node_texts import text_of
from trt_builder.service.jobs import JOBS


def test_the_gain_comes_from_the_tuner_until_a_race_has_measured_it(model, shared_store, own_store):
    copy_store(shared_store, own_store)
    for engine in own_store.engines():
        rewrite(own_store, engine, speedup=40.0)
    fast = loader(model)
    for _ in range(2):
        sample(fast)
    first = text_of("7").splitlines()[0]
    speedup, share, saved = re.fullmatch(r"(.*)x faster · (.*)% on the engine · saved (.*) s", first).groups()
    split = node_texts.split_of(benchmark.last_image())
    assert 20 < float(speedup) < 50 and float(saved) > 0
    assert int(share) == pytest.approx(100 * split["engine"] / sum(split.values()), abs=0.5)
    image, measured = benchmark.last_image(), benchmark.run()
    assert benchmark.last_image() is image and 0 < measured.error < 0.03
    assert not text_of("7").startswith(speedup)
    assert actions.status()["last_image"]["measured"]["speedup"] == measured.speedup


def test_a_patchs_time_is_shown_apart(model):
    def slow(q, k, v, options):
        time.sleep(0.1)
        return q, k, v

    (fast := loader(model)).set_model_attn2_patch(slow)
    sample(fast)
    split = node_texts.split_of(benchmark.last_image())
    assert split["call_outs"] > 0.8 and split["engine"] > 0


@pytest.mark.parametrize("name", ["BuildTRTEngine", "TensorRTUNetLoader", "TensorRTVAELoader"])
def test_every_input_has_a_tooltip(name):
    inputs = node(name).INPUT_TYPES()
    assert all(options["tooltip"] for _, options in (inputs["required"] | inputs["optional"]).values())


def test_an_older_job_does_not_speak_for_a_newer_order(model, shared_store):
    first = node("BuildTRTEngine").build(model, width=56, height=56, node_id="5")[1]
    assert first in text_of("5")
    assert build(model, node_id="5") in text_of("5")
    JOBS.cancel(shared_store, first)
    assert "is ready" in text_of("5") and first not in text_of("5")
