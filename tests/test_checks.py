"""An engine that goes wrong never reaches the image without a word."""

import pytest
import torch
from machine import CALL_TOLERANCE, assert_ran_on_plans, copy_store, finish_builds
from unets import accelerated, call, unet

from trt_builder import report
from trt_builder.core.errors import EngineError
from trt_builder.core.reasons import Code
from trt_builder.models import accuracy
from trt_builder.models.accuracy import relative_error
from trt_builder.runtime.engine import Engine


@pytest.fixture(scope="module", autouse=True)
def built():
    accelerated()


def spoil_plans(monkeypatch, spoil):
    real = Engine.kernel

    def kernel(*arguments):
        run = real(*arguments)
        return lambda operands: [spoil(output) for output in run(operands)]

    monkeypatch.setattr(Engine, "kernel", kernel)


def fail(output):
    raise EngineError("The card fell off the bus.")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [(lambda x: x * 1.2, Code.INACCURATE), (lambda x: x * torch.nan, Code.NOT_FINITE), (fail, Code.ENGINE_SET_ASIDE)],
)
def test_a_faulty_engine_is_set_aside_at_its_first_call(monkeypatch, spoil, reason):
    spoil_plans(monkeypatch, spoil)
    fast = accelerated()
    for timestep in (999, 400):
        assert relative_error(call(fast, timestep=timestep), call(unet(), timestep=timestep)) < CALL_TOLERANCE
    assert not report(fast).engines
    assert {reason, Code.ENGINE_SET_ASIDE} <= report(fast).codes and report(fast).fallbacks.total() == 2


def test_weights_that_overflow_later_get_a_message():
    fast = accelerated()
    call(fast)
    assert_ran_on_plans(report(fast))
    fast.mid_block.resnets[0].conv1.weight.data.fill_(torch.inf)
    assert not call(fast).isfinite().all()
    assert Code.OVERFLOW in report(fast).codes and not report(fast).engines


def test_a_call_that_the_host_refuses_does_not_cost_the_engine():
    fast = accelerated()
    with pytest.raises(RuntimeError), torch.no_grad():
        latent = torch.zeros(2, 5, 16, 16, dtype=fast.dtype, device=fast.device)
        fast(latent, 500, latent.new_zeros(2, 77, 64))
    call(fast)
    assert_ran_on_plans(report(fast))


def test_a_damaged_plan_is_never_loaded_and_is_built_again(shared_store, own_store):
    copy_store(shared_store, own_store)
    fast = accelerated()
    for plan in own_store.home.glob("plans/*.plan"):
        plan.write_bytes(plan.read_bytes()[:-1] + b"?")
    assert relative_error(call(fast), call(unet())) < CALL_TOLERANCE
    assert Code.ENGINE_UNUSABLE in report(fast).codes and not report(fast).engines
    finish_builds()
    assert relative_error(call(fast), call(unet())) < CALL_TOLERANCE
    assert_ran_on_plans(report(fast))


def test_the_limit_widens_only_with_pytorchs_own_error():
    truth = torch.ones(100)
    assert accuracy.judge([truth * 1.01], lambda: [truth], [truth], accuracy.LIMIT).passed
    assert not accuracy.judge([truth * 1.03], lambda: [truth * 1.001], [truth], accuracy.LIMIT).passed
    assert accuracy.judge([truth * 1.03], lambda: [truth * 1.01], [truth], accuracy.LIMIT).passed
    assert not accuracy.judge([truth * torch.nan], lambda: [truth * torch.inf], [truth], accuracy.LIMIT).passed


def test_the_float32_truth_equals_a_float32_model():
    half = unet().cpu().half()
    inputs = torch.randn(1, 4, 8, 8).half(), torch.tensor(500), torch.randn(1, 77, 64).half()
    with torch.no_grad():
        truth = accuracy.in_float32(half, *inputs).sample
        assert half.dtype == torch.float16
        expected = half.float()(inputs[0].float(), inputs[1], inputs[2].float()).sample
    assert relative_error(truth, expected) < 1e-5


def test_every_result_of_a_call_is_checked():
    accelerator, good, bad = accelerated()._trt_builder.accelerator, torch.ones(2), torch.tensor([1, torch.nan])
    for results, notes in (([good, {"steps": torch.arange(2)}], 0), ([good, {"sound": bad}], 1)):
        with accelerator.image():
            accelerator.in_pytorch(lambda results=results: results, Code.NO_SAMPLER())
            assert not accelerator.report.notes, "reading it now would stall the card"
        assert (Code.PYTORCH_NOT_FINITE in accelerator.report.codes) == bool(notes)
