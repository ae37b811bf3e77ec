"""What the loader says of its speed, and what it advises."""

import time

import pytest
import torch
from machine import copy_store, rewrite, wait_until
from workflow import CPU, build, loader, node, sample, vae_loader, with_lora

from trt_builder.bench.fixtures.comfyui_vaes import seeded_vae
from trt_builder.compiler.process.request import Request
from trt_builder.core.errors import BuildFailed, EngineError
from trt_builder.core.policy import BUILD
from trt_builder.core.reasons import Code
from trt_builder.hosts.comfyui import running
from trt_builder.hosts.comfyui.panel import actions, benchmark, runs
from trt_builder.hosts.comfyui.panel.node_texts import text_of
from trt_builder.hosts.comfyui.panel.passes import MEASUREMENTS, Measurement
from trt_builder.service import jobs
from trt_builder.service.jobs import JOBS
from trt_builder.weights.seeded import seeded_tensor


def last_pass():
    return runs.last().passes["7"].all[-1]


def as_if_measured(pytorch, engine, done=None):
    """Gives a pass, or the last one, a measurement, in multiples of its own time for a call."""
    done = done or last_pass()
    mean = sum(done.calls) / len(done.calls)
    MEASUREMENTS[done.key] = Measurement(pytorch, engine, 0, (pytorch * mean, engine * mean))
    return sum(done.calls)


def test_a_gain_is_stated_only_once_it_is_measured_and_is_that_of_the_whole_wait(model, shared_store, own_store):
    copy_store(shared_store, own_store)
    for engine in own_store.engines():
        rewrite(own_store, engine, speedup=40.0)
    fast = loader(model)
    sample(fast)
    with runs.joined() as run:
        sample(fast)
        time.sleep(0.3)
    assert run.speedup is None and "faster" not in text_of("7") and "press Measure" in text_of("7")
    measured = benchmark.run()
    assert runs.last() is run and 0 < measured.error < 0.03
    assert actions.status()["last_image"]["measured"]["speedup"] == measured.speedup
    in_network, wait = as_if_measured(30, 1), sum(run.seconds.values())
    assert run.saved == pytest.approx(29 * in_network) and wait > in_network + 0.3
    assert run.speedup == pytest.approx((wait + run.saved) / wait)
    assert text_of("7").startswith(f"Whole run {run.speedup:.1f}x faster")


def test_loading_is_not_multiplied_into_the_gain_and_a_measurement_ends_with_its_patches(model):
    sample(fast := loader(model), steps=1)
    benchmark.run()
    as_if_measured(0.25, 0.1)
    assert runs.last().saved is None and "faster" not in text_of("7") and "first step was slow" in text_of("7")
    in_network = as_if_measured(1.5, 0.5)
    assert runs.last().saved == pytest.approx(0.5 * in_network)
    sample(fast)
    assert last_pass().measurement
    (patched := fast.clone()).set_model_output_block_patch(lambda h, skip, options: (h, skip))
    for changed, settings in [(patched, {}), (with_lora(fast), {}), (fast, {"cfg": 1.0}), (fast, {"width": 72})]:
        sample(changed, **settings)
        assert last_pass().report.engines and last_pass().measurement is None and runs.last().speedup is None


def test_a_run_covers_all_of_its_passes_and_each_is_measured(model):
    fast = loader(model, "use PyTorch")
    with runs.joined() as run:
        for width in (160, 64, 72):
            sample(fast, width=width)
    first, second = text_of("7").splitlines()
    assert "1 of 3 passes in PyTorch" in first and not first.startswith("100%") and "No engine fits 160x64" in second
    assert "when_no_engine_fits" in second
    benchmark.run()
    assert [bool(each.measurement) for each in run.passes["7"].all] == [False, True, True]
    _, one, other = run.passes["7"].all
    lost, gained = as_if_measured(0.1, 0.05, one) * 0.9, as_if_measured(1.001, 1, other) * 0.001
    assert run.saved in (None, pytest.approx(gained - lost)), "one pass's gain has hidden the other's loss"
    del MEASUREMENTS[one.key]
    gained = as_if_measured(100, 1, other) * 99
    assert one.beside_the_engine > 0 and run.saved == pytest.approx(gained - one.beside_the_engine)


def test_measuring_orders_nothing_and_times_no_other_engine(model, shared_store, own_store):
    copy_store(shared_store, own_store)
    sample(fast := loader(model, BUILD), width=88)
    (name,), before = last_pass().report.engines, node("TensorRTUNetLoader").IS_CHANGED(node_id="7")
    benchmark.run()
    sample(fast, width=88)
    assert not JOBS.of(own_store)
    build(model, max_batch_size=1)
    actions.delete(name)
    with pytest.raises(EngineError, match=f"{name} has been deleted"):
        benchmark.run()
    assert node("TensorRTUNetLoader").IS_CHANGED(node_id="7") != before, "a fixed seed would run nothing"


def test_a_failed_build_of_a_vae_is_reported_and_can_be_tried_again(own_store, monkeypatch):
    def fail(job, request):
        tries.append(job)
        raise BuildFailed("The disk is gone.")

    def decode():
        fast.decode(seeded_tensor((1, 4, 2, 2), torch.float32, CPU))
        wait_until(lambda: not JOBS.pending(own_store))
        return len(set(tries))

    tries, fast = [], vae_loader(seeded_vae())
    monkeypatch.setattr(jobs, "_run_child", fail)
    monkeypatch.setattr(actions, "_findings", list)
    assert [decode(), decode()] == [1, 1]
    assert "Retry" in text_of("9") and "Build TRT Engine" not in text_of("9") + actions.report()["text"]
    (folder := own_store.home / "engines" / "torn").mkdir(parents=True)
    (folder / "manifest.json").write_text("{")
    report = actions.report()["text"]
    assert f"Building {tries[0].name} failed:\nThe disk is gone." in report and "torn; " in report
    assert "None" not in report and "call_outs" not in report
    assert JOBS.retry(tries[0]).ended.wait(60) and len(set(tries)) == 2
    JOBS.clear(own_store)
    assert decode() == 3


def test_a_pass_that_awaited_a_tuning_follows_that(model, shared_store, own_store, monkeypatch):
    copy_store(shared_store, own_store)
    monkeypatch.setattr(JOBS, "tuning_is_held", True)
    sample(loader(model))
    (name,) = (report := last_pass().report).engines
    report.fallbacks[Code.BEING_TIMED(name)] = 1
    job = JOBS.tune(Request.of(own_store.spec_of(name), own_store, running.host(), CPU), running.host())
    assert text_of("7").endswith("will be tuned when ComfyUI is idle.")
    job.cancel()
    assert "Tune now" in text_of("7")


def test_a_patchs_time_is_shown_apart(model):
    def slow(q, k, v, options):
        time.sleep(0.1)
        return q, k, v

    (fast := loader(model)).set_model_attn2_patch(slow)
    sample(fast)
    seconds = actions.status()["last_image"]["seconds"]
    assert seconds["call_outs"] > 0.8 and seconds["engine"] > 0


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
