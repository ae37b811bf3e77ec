"""Models that run block by block, on the torch backend: `auto` takes it on Hopper, and without TensorRT."""

import os
from dataclasses import replace

import pytest
from engines import AloneOnTheCard
from machine import LATENT_TOLERANCE, ON_GPU, rewrite
from small_models import AURAFLOW, FLUX, QWEN, SD3, SVD, WAN, assert_same
from workflow import loader, report

from trt_builder.bench.faults import require_every_tactic
from trt_builder.compiler import assemble
from trt_builder.compiler.process import child
from trt_builder.compiler.tune.speedup import without_idle_plans
from trt_builder.core.errors import EngineError
from trt_builder.core.reasons import Code
from trt_builder.models.accuracy import relative_error
from trt_builder.service import jobs
from trt_builder.service.jobs import JOBS
from trt_builder.store import compile_caches
from trt_builder.store.manifest import Choice

# Inductor takes a quarter of a minute for each on two cores.
MODELS = [FLUX, SD3, AURAFLOW, WAN, SVD, QWEN] if ON_GPU else [WAN]


@pytest.mark.parametrize("small", MODELS, ids=lambda small: small.name)
def test_blocks_run_on_inductor_before_tuning_and_after(small, own_store):
    model = small.load()
    name, fast = small.build(model, backend="torch"), loader(model)
    if own_store.find(name) is None:  # No family describes it, so its build waits for a call.
        small.sample(fast)
    (build,) = JOBS.of(own_store)
    built = build.wait()
    assert built.speedup is None and not any(choice.rejected for choice in built.choices)
    assert {choice.tactic for choice in built.choices if choice.plan} == {"inductor"}
    for request in ({}, {"width": 88, "tokens": 5, "cfg": 1.0}):
        assert_same(small.sample, fast, model, **request)

    tuned = JOBS.tune(build.request, build.host).wait()
    assert not any(choice.uncompiled for choice in tuned.choices)
    opened = [choice for choice in tuned.choices if not choice.exact]
    assert sum("inductor" in choice.timings for choice in opened) == len(built.plans) and tuned.speedup
    assert {choice.plan for choice in opened if choice.plan} <= set(built.plans)
    # On a noisy machine, the measured figure may be below 1, and PyTorch may win every part.
    rewrite(own_store, tuned, speedup=1.5)
    assert relative_error(small.sample(fast), small.sample(model)) < LATENT_TOLERANCE
    assert report(fast).speedups == {tuned.name: 1.5} and ("inductor" in report(fast).ms) == bool(tuned.plans)

    cache = compile_caches.folder_of(own_store.home, tuned.name)
    assert any(cache.glob("inductor/*/*.py")) == any(cache.glob("triton/*/*.cubin")) == ON_GPU
    assert tuned.size > tuned.cache_bytes >= ON_GPU
    own_store.remove(tuned.name)
    assert not cache.exists()


@pytest.mark.skipif(ON_GPU, reason="It builds in this process, where the host is then set up for the card.")
def test_on_hopper_a_long_attention_starts_on_cudnn(own_store, monkeypatch):
    def in_this_process(job, request):
        with own_store.staging() as staging:
            child._work(job.task, request, staging, AloneOnTheCard())

    monkeypatch.setenv("TRT_BUILDER_WORKERS", "1")
    monkeypatch.setattr(jobs, "_run_child", in_this_process)
    monkeypatch.setattr(assemble, "_is_hopper", lambda device: True)
    monkeypatch.setattr(assemble, "_LONG_ATTENTION", 20)
    engine = own_store.open(WAN.build(model := WAN.load(), backend="torch"))
    assert {choice.tactic for choice in engine.choices} == {"inductor", "cudnn"}
    assert all(choice.timings and not choice.rejected for choice in engine.choices)
    assert_same(WAN.sample, fast := loader(model), model)
    assert "cudnn" in report(fast).ms


def test_without_a_compiler_blocks_run_in_pytorch_and_the_loader_says_why(own_store, tmp_path, monkeypatch):
    for name in ("CC", "CXX"):
        monkeypatch.setenv(name, str(tmp_path / f"no_{name}"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)  # Only a new interpreter reads those.
    monkeypatch.setenv("TRT_BUILDER_WORKERS", "3")  # The error must get out of a worker.
    model = WAN.load()
    WAN.build(model, backend="torch")
    fast = loader(model, "use PyTorch")
    assert relative_error(WAN.sample(fast), WAN.sample(model)) < LATENT_TOLERANCE
    assert not report(fast).engines and Code.TACTIC_FAILED in report(fast).codes
    monkeypatch.setattr(JOBS, "all", JOBS.of(own_store).copy)
    with pytest.raises(EngineError, match="inductor did not compile for part"):
        require_every_tactic()


def test_a_choice_for_exact_shapes_stays_only_if_it_was_measured_to_be_faster():
    opened = Choice("kind", "blocks.0", "part1", ((1,),), ((8,),), ((64,),), 1, "inductor", timings={"inductor": 1.0})
    exact = replace(opened, low=((8,),), high=((8,),))
    faster, untimed = replace(exact, timings={"inductor": 0.9}), replace(exact, tactic="pytorch", timings={})
    assert without_idle_plans([opened, exact, faster, untimed]) == [opened, faster]
    elsewhere, on_our_kernels = (
        replace(exact, low=((4,),), usual=((4,),), high=((4,),)),
        replace(opened, tactic="other"),
    )
    assert without_idle_plans([opened, elsewhere]) == [opened, elsewhere]
    assert without_idle_plans([on_our_kernels, elsewhere]) == [on_our_kernels]
