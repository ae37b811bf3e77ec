"""What a new process does with an engine that is in the store."""

import threading
from dataclasses import replace

import pytest
from engines import probe, run_probe
from machine import BACKEND, DEVICE, ON_GPU, assert_ran_on_plans

from trt_builder import Profile
from trt_builder.backends import onnxruntime
from trt_builder.core.reasons import Code
from trt_builder.runtime import engine as engines
from trt_builder.runtime.preloading import wait_for_loads

REFUSED = b"from another driver"


@pytest.fixture
def loads(monkeypatch):
    """The thread of each load of a plan."""
    found, load = [], engines.load_plan
    monkeypatch.setattr(engines, "load_plan", lambda *args: found.append(threading.current_thread()) or load(*args))
    return found


def loaded_ahead(store, **preferences):
    return run_probe(store, prepare=lambda accelerator: (accelerator.load_ahead(), wait_for_loads()), **preferences)


def test_plans_are_loaded_before_the_first_call_unless_they_are_damaged(own_store, loads):
    engine = probe(own_store).build(Profile.of(32, 32)).wait()
    assert_ran_on_plans(loaded_ahead(own_store))
    assert loads and threading.main_thread() not in loads
    (own_store.home / "plans" / engine.plans[0].plan.name).write_bytes(b"cut short")
    assert Code.ENGINE_UNUSABLE in loaded_ahead(own_store, when_no_engine_fits="use PyTorch").codes


def test_a_cache_that_is_refused_is_written_anew(own_store, monkeypatch):
    engine = probe(own_store).build(Profile.of(32, 32), BACKEND).wait()
    own_store.replace_caches(engine.name, {plan.key: REFUSED for plan in engine.plans})
    if not ON_GPU:  # ONNX Runtime keeps no cache on the CPU.
        monkeypatch.setattr(onnxruntime.LoadedPlan, "is_cache_refused", True)
        monkeypatch.setattr(onnxruntime.LoadedPlan, "cache", lambda plan: b"compiled again")
    assert_ran_on_plans(run_probe(own_store))
    renewed = own_store.find_intact(engine.name)
    used = [choice.plan for choice in renewed.choices if choice.exact and choice.plan]
    assert used and all(own_store.read(plan.cache) != REFUSED for plan in used)
    assert replace(renewed, choices=()) == replace(engine, choices=())
    if ON_GPU:
        assert not any(engines.load_plan(BACKEND, plan, own_store.read, DEVICE).is_cache_refused for plan in used)
