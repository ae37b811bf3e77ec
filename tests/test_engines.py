"""Which engine is chosen, and what a loaded one keeps."""

import weakref
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from engines import probe, run_probe
from machine import DEVICE, assert_ran_on_plans, rewrite

from trt_builder import Profile
from trt_builder.backends.registry import TACTICS
from trt_builder.backends.tactic import Tactic
from trt_builder.core.reasons import Code
from trt_builder.cuda.timeline import ENGINE, Timeline
from trt_builder.runtime.engine import KERNELS_PER_CHOICE, Engine, load_plan
from trt_builder.store.manifest import Choice, PlanRecord, StoredFile


def test_a_static_engine_that_is_slower_than_pytorch_hides_no_other(own_store):
    static, ranged = (probe(own_store).build(Profile.of(side, side)).wait() for side in (32, (16, 48, 64)))
    assert list(run_probe(own_store).engines) == [static.name]
    rewrite(own_store, static, speedup=0.8)
    assert_ran_on_plans(report := run_probe(own_store))
    assert list(report.engines) == [ranged.name]
    rewrite(own_store, ranged, speedup=0.9)
    assert Code.ENGINE_SLOWER in run_probe(own_store).codes


@pytest.mark.parametrize("truth", [1.3, 0.7])
def test_real_steps_decide_on_an_engine_that_the_tuner_found_slower(own_store, monkeypatch, truth):
    def seconds(timeline):
        return [Counter({side: 1 / truth if side == ENGINE else 1.0 for side in call}) for call in real(timeline)]

    real = Timeline.seconds
    monkeypatch.setattr(Timeline, "seconds", seconds)
    rewrite(own_store, engine := probe(own_store).build(Profile.of(32, 32)).wait(), speedup=0.96)
    reports = [run_probe(own_store) for _ in range(34)]
    wins = truth > 1  # The engine's first call loads it, and so its first try takes two images.
    assert [bool(x.engines) for x in reports] == [False, True, True, wins, not wins, *[wins] * 27, not wins, wins]
    assert_ran_on_plans(reports[1])
    assert reports[-1].speedups == ({engine.name: pytest.approx(truth)} if wins else {})
    assert (Code.ON_TRIAL in reports[32].codes) == wins and (Code.ENGINE_SLOWER in reports[-1].codes) != wins


@pytest.mark.parametrize("disturbed", [2, 7])
def test_one_disturbed_call_does_not_keep_a_faster_engine_out(own_store, monkeypatch, disturbed):
    def seconds(timeline):
        own = 2.0 if len(reports) == disturbed + 1 else 0.5
        return [Counter({side: own if side == ENGINE else 1.0 for side in call}) for call in real(timeline)]

    real, reports = Timeline.seconds, []
    monkeypatch.setattr(Timeline, "seconds", seconds)
    rewrite(own_store, probe(own_store).build(Profile.of(32, 32)).wait(), speedup=0.96)
    while len(reports) < 10:
        reports.append(run_probe(own_store))
    assert reports[disturbed].engines
    for report in reports[5:]:
        assert_ran_on_plans(report)


def test_a_blocks_python_counts_as_in_its_quickest_stretch_of_launches():
    engine, known = Engine([], None), []
    for stretch in ([9.0] * 6, [9.0], [0.1] + [2.0] * 6, [30.0] * 7):
        for ms in stretch:
            engine.note_launch("graph", ms)
        known.append(engine.launch_ms("graph"))
    assert known == [0, 9, 2, 2]


def test_only_the_kernels_of_the_latest_shapes_are_kept():
    class Kernel:
        def __init__(self, shapes):
            alive.add(self)

    class Plan:
        kernel = Kernel

    alive, record, shapes = weakref.WeakSet(), PlanRecord("key", None), ((1, 8),)
    choice = Choice("kind", "block", "part", shapes, shapes, ((999, 8),), 1, "tensorrt", record)
    engine = Engine([choice], lambda tactic, record: Plan())
    usual = engine.kernel("tensorrt", record, shapes)
    for batch in range(2, 100):
        engine.kernel("tensorrt", record, ((batch, 8),))
        assert engine.kernel("tensorrt", record, shapes) is usual
    assert len(alive) == KERNELS_PER_CHOICE


@pytest.mark.parametrize("leaks", [True, False])
def test_a_plan_that_leaks_is_loaded_once(monkeypatch, leaks):
    monkeypatch.setitem(TACTICS, "counted", Tactic("counted", None, load=lambda *_: object(), leaks=leaks))
    record = PlanRecord("key", StoredFile(f"{leaks:064}", 1, ".plan"))
    first, second = (load_plan("counted", record, lambda file: b"", DEVICE) for _ in range(2))
    assert (first is second) == leaks


def test_a_traced_parts_plan_for_open_sizes_is_loaded_with_its_exact_one():
    shapes, loaded = ((1, 8),), []
    exact = Choice("kind", "block", "part", shapes, shapes, shapes, 1, "tensorrt", PlanRecord("exact", None))
    opened = replace(exact, high=((999, 8),), plan=PlanRecord("open", None))
    other = replace(opened, part="other", plan=PlanRecord("other", None))
    engine = Engine([opened, other, exact], lambda _, record: loaded.append(record.key) or SimpleNamespace(kernel=list))
    engine.traces.append(None)
    engine.kernel("tensorrt", exact.plan, shapes)
    assert loaded == ["exact", "open"]
    engine.kernel("tensorrt", opened.plan, ((5, 8),))
    assert loaded == ["exact", "open"]
