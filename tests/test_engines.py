"""Which engine is chosen, and what a loaded one keeps."""

import weakref

from engines import probe, run_probe
from machine import assert_ran_on_plans, rewrite

from trt_builder import Profile
from trt_builder.runtime.engine import KERNELS_PER_CHOICE, Engine
from trt_builder.store.manifest import Choice, PlanRecord


def test_a_static_engine_that_is_slower_than_pytorch_hides_no_other(own_store):
    static, ranged = (probe(own_store).build(Profile.of(side, side)).wait() for side in (32, (16, 48, 64)))
    assert list(run_probe(own_store).engines) == [static.name]
    rewrite(own_store, static, speedup=0.8)
    assert_ran_on_plans(report := run_probe(own_store))
    assert list(report.engines) == [ranged.name]
    rewrite(own_store, ranged, speedup=0.9)
    assert "0.80x of PyTorch's speed" in str(run_probe(own_store))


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
