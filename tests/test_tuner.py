import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from engines import probe, run_probe
from machine import BACKEND, CALL_TOLERANCE, DEVICE, ON_GPU, rewrite, wait_until
from unets import call, unet

import trt_builder
from trt_builder import Profile, report
from trt_builder.backends import conditions
from trt_builder.backends.tactic import Tactic
from trt_builder.compiler.process.link import Link
from trt_builder.compiler.process.request import WAITING_FOR_A_TURN, Request
from trt_builder.compiler.tune.part_tester import PartTester
from trt_builder.core.errors import NoEngineFits
from trt_builder.core.host import Host
from trt_builder.core.reasons import Code
from trt_builder.models.accuracy import relative_error
from trt_builder.service import orders, turns
from trt_builder.service.jobs import JOBS
from trt_builder.service.listing import as_text, listing
from trt_builder.store import Store
from trt_builder.store.manifest import TUNER, UNSTEADY


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """An engine of the torch backend on the CPU, or of TensorRT on a GPU, tuned beside a host that is never idle."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRT_BUILDER_HOME", str(tmp_path_factory.mktemp("tuned")))
        patch.setattr(turns, "SHARE", 5.0)
        store, host = Store.default(), Host("diffusers", busy=lambda: True)
        fast = trt_builder.accelerate(unet(), profile=Profile.of(128, 128), backend=BACKEND if ON_GPU else "torch")
        (before,) = store.engines()
        job = JOBS.tune(Request.of(before.spec, store, host, DEVICE), host)
        wait_until(lambda: job.progress >= 0.7 or job.ended.is_set(), 600)
        time.sleep(2)
        stage = job.stage
        wait_until(lambda: probe(store).before_image() or job.ended.is_set(), 600)
        yield fast, store, before, job.wait(), stage


def test_the_tuner_compiles_at_once_and_times_only_in_pauses_before_images(tuned):
    assert tuned[4] == WAITING_FOR_A_TURN and tuned[3].speedup


def test_a_turn_is_taken_again_if_the_host_woke_during_it():
    def work():
        result = next(results)
        link.require_the_turn()
        return result

    link, tidied = Link.__new__(Link), []
    answers, results = iter([True, False, True, True]), iter(["disturbed", "clean"])
    link._ask = lambda question: next(answers)
    assert link.in_a_turn(work, lambda: tidied.append(None)) == "clean" and len(tidied) == 2


def test_an_attention_meets_lengths_that_fill_its_tiles_and_others():
    tester, met = PartTester.__new__(PartTester), set()
    tester._context = SimpleNamespace(spec=SimpleNamespace(traced=True))
    tester._inputs, tester._heads = [torch.zeros(2, length, 8) for length in (300, 77, 77)], 2
    tester.meet_other_lengths(
        Tactic("any", None, prepares_each_shape=True, attend=lambda *qkv: met.add(tuple(x.shape[1] for x in qkv[:3])))
    )
    assert met == {(queries, keys, keys) for queries in (511, 512) for keys in (255, 256)}


def test_each_part_gets_its_fastest_tactic_and_the_user_sees_it(tuned):
    _, store, before, after, _ = tuned
    assert before.speedup is None and after.speedup > 0 and after.name == before.name
    for choice in after.choices:
        assert choice.timings[choice.tactic] == min(choice.timings.values())
        if choice.exact and choice.part not in ("attention", "whole_block"):
            assert {"inductor", "pytorch"} <= choice.timings.keys(), choice.rejected
    text = as_text(listing(store), with_choices=True)
    assert f"{after.speedup:.2f}x as fast" in text and "inductor" in text


def test_the_user_sees_why_a_tactic_was_not_timed(tuned):
    _, store, _, after, _ = tuned
    rewrite(store, after, choices=tuple(replace(c, rejected={"triton": "Out of memory."}) for c in after.choices))
    assert "not triton: Out of memory." in as_text(listing(store), with_choices=True)


def test_the_tuned_engine_matches_pytorch(tuned):
    fast, store, _, after, _ = tuned
    rewrite(store, after, speedup=1.5)  # On a noisy machine, the measured figure may be below 1.
    for shape in ({}, {"batch": 1}):
        assert relative_error(call(fast, **shape), call(unet(), **shape)) < CALL_TOLERANCE
        assert report(fast).replays == 1 and [*report(fast).speedups.values()] == [1.5]
    call(fast)
    planned = [c for c in after.choices if c.plan and c.exact]
    assert (report(fast).plan_runs > 0) == bool(planned)


def test_an_engine_that_is_slower_than_pytorch_is_not_used(tuned):
    fast, store, _, after, _ = tuned
    rewrite(store, after, speedup=0.8)
    assert relative_error(call(fast), call(unet())) < CALL_TOLERANCE
    assert not report(fast).engines and Code.ENGINE_SLOWER in report(fast).codes


BUSY = Host("probe", busy=lambda: True)


def waiting_for_the_card(job):
    wait_until(lambda: job.turns._is_wanted or job.ended.is_set(), 600)
    return job


def test_the_tuner_leaves_an_engine_that_another_host_has_changed_meanwhile(own_store):
    before = probe(own_store).build(Profile.of(32, 32), "torch").wait()
    busy = [True]
    host = Host("probe", busy=lambda: busy[0])
    job = waiting_for_the_card(JOBS.tune(Request.of(before.spec, own_store, host, DEVICE), host))
    rewrite(own_store, before, error=0.0125)
    busy[0] = False
    assert (job.wait().error, job.engine.speedup) == (0.0125, None)


def test_tune_now_times_a_tuned_engine_again_before_the_next_image(own_store):
    built = probe(own_store).build(Profile.of(32, 32), "torch").wait()
    rewrite(own_store, built, speedup=99.0, tuner=TUNER, tuned_with=conditions.present(ON_GPU))
    job = waiting_for_the_card(orders.tune_now(own_store, built.name, "probe", BUSY, DEVICE))
    run_probe(own_store)
    assert 0 < job.wait().speedup < 99
    with pytest.raises(NoEngineFits, match="It is for probe"):
        orders.tune_now(own_store, built.name, "comfyui", BUSY, DEVICE)


def test_unsteady_timings_are_taken_again_after_a_while(own_store, monkeypatch):
    target = probe(own_store)
    built = target.build(Profile.of(32, 32), "torch").wait()
    monkeypatch.setattr("trt_builder.service.jobs.is_tunable", lambda spec: True)
    rewrite(own_store, (first := target.tune_if_needed(built)).wait(), tuner=UNSTEADY)
    assert target.tune_if_needed(own_store.open(built.name)) is first
    monkeypatch.setattr("trt_builder.service.jobs.SECONDS_BETWEEN_TUNINGS", 0)
    assert target.tune_if_needed(own_store.open(built.name)).wait().written > first.engine.written
