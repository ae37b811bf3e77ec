import pytest
import torch
from machine import assert_ran_on_plans
from unets import call, unet

import trt_builder
from trt_builder import Profile, report
from trt_builder.backends import triton_library
from trt_builder.core.errors import BackendUnavailable
from trt_builder.core.precisions import PRECISIONS
from trt_builder.core.reasons import Code
from trt_builder.models.accuracy import relative_error
from trt_builder.service.listing import as_text, listing
from trt_builder.store import Store

FP8_LIMIT = PRECISIONS["fp8"].call_limit
SMALL = {"width": 32, "height": 32}


@pytest.fixture
def fast(fp8):
    return trt_builder.accelerate(unet(), profile=Profile.of(32, 32), backend="torch", precision="fp8")


def test_fp8_stays_within_its_limit_and_says_what_it_costs(fast):
    assert 0.003 < relative_error(call(fast, **SMALL), call(unet(), **SMALL)) < FP8_LIMIT
    assert_ran_on_plans(report(fast))
    assert (
        "-fp8-" in min(report(fast).engines)
        and Code.WEIGHT_COPIES in report(fast).codes
        and Code.LOSSY("15%") in report(fast).reasons
    )
    found = listing(Store.default())
    assert any(row["fp8_bytes"] > 0 for row in found["engines"]) and "FP8, which takes" in as_text(found, False)


def test_weights_that_are_rewritten_in_place_reach_the_fp8_copies(fast):
    plain, before = unet(), call(fast, **SMALL)
    for network in (fast, plain):
        for name, weight in network.named_parameters():
            if "ff.net.2.weight" in name:
                weight.data.neg_()
    after = call(fast, timestep=999, **SMALL)
    assert_ran_on_plans(report(fast))
    assert relative_error(after, call(plain, **SMALL)) < FP8_LIMIT < relative_error(after, before) / 2


def test_weights_beyond_the_range_of_fp8_fail_its_check(fast):
    plain = unet()
    for network in (fast, plain):
        for name, weight in network.named_parameters():
            if "ff.net.2.weight" in name:
                weight.data[0, 0] = 200
    assert relative_error(call(fast, **SMALL), call(plain, **SMALL)) < 0.003
    assert not report(fast).engines and Code.ENGINE_SET_ASIDE in report(fast).codes


def test_a_kernel_that_triton_cannot_compile_costs_the_engine_and_not_the_image(fast, monkeypatch):
    def fail(*arguments):
        raise ValueError("no such architecture")

    monkeypatch.setattr("trt_builder.kernels.launch._launch", fail)
    assert relative_error(call(fast, **SMALL), call(unet(), **SMALL)) < 0.003
    assert not report(fast).engines and Code.ENGINE_SET_ASIDE in report(fast).codes


def test_an_fp8_engine_is_never_chosen_unasked(fast):
    from trt_builder.runtime.selection import EngineSelector, Preferences

    theirs = fast._trt_builder.accelerator.selector
    (engine,) = [engine for engine in theirs.target.store.engines() if engine.spec.precision == "fp8"]
    assert theirs.choose(engine.spec.call) == engine
    plain = EngineSelector(theirs.target, Preferences(when_no_engine_fits="use PyTorch"))
    assert Code.NO_ENGINE_FITS in plain.choose(engine.spec.call).codes
    with pytest.raises(trt_builder.TRTBuilderError, match="Its precision is 'fp8'"):
        EngineSelector(theirs.target, Preferences(engine.name)).check_named_engine()


def test_fp8_is_refused_with_the_reason_where_it_cannot_run(monkeypatch):
    card = torch.device("cuda", 0)
    monkeypatch.setattr("trt_builder.core.triton_setup.problem", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "RTX 3090")
    with pytest.raises(BackendUnavailable, match="RTX 3090 has no FP8"):
        triton_library.check_precision("fp8", card, "float16")
    with pytest.raises(BackendUnavailable, match="no precision 'int4'"):
        triton_library.check_precision("int4", card, "float16")
    monkeypatch.setattr("trt_builder.core.triton_setup.problem", lambda: "Install it.")
    with pytest.raises(BackendUnavailable, match=r"FP8 runs on Triton\. Install it"):
        triton_library.check_precision("fp8", card, "float16")
