"""Models that run block by block, on the torch backend: `auto` takes it on Hopper, and without TensorRT."""

import pytest
from machine import LATENT_TOLERANCE, ON_GPU, assert_ran_on_plans, rewrite
from small_models import AURAFLOW, FLUX, QWEN, SD3, SVD, WAN
from workflow import loader, report

from trt_builder.accuracy import relative_error
from trt_builder.build.jobs import JOBS

# Inductor takes a quarter of a minute for each on two cores.
MODELS = [FLUX, SD3, AURAFLOW, WAN, SVD, QWEN] if ON_GPU else [WAN]


@pytest.mark.parametrize("small", MODELS, ids=lambda small: small.name)
def test_blocks_run_in_pytorch_until_the_tuner_has_compiled_them(small, own_store):
    model = small.load()
    small.build(model, backend="torch")
    fast, expected = loader(model), small.sample(model)
    assert relative_error(small.sample(fast), expected) < LATENT_TOLERANCE
    assert report(fast).plan_runs == 0 and "none is built yet" in str(report(fast))

    (build,) = JOBS.of(own_store)
    tuned = JOBS.tune(build.request, build.host).wait()
    assert not [choice.rejected for choice in tuned.choices if "inductor" in choice.rejected]
    rewrite(own_store, tuned, speedup=1.5)  # On a noisy machine, the measured figure may be below 1.
    assert relative_error(small.sample(fast), expected) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))
    assert report(fast).engines.keys() == {tuned.name} and tuned.spec.environment.backend == "torch"
