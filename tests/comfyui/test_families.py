"""Flux, SD 3, AuraFlow, SVD and Wan, and models that no family describes, against ComfyUI alone."""

from types import SimpleNamespace

import pytest
import torch
from machine import LATENT_TOLERANCE, assert_ran_on_plans, finish_builds
from small_models import (
    AURAFLOW,
    CHROMA,
    FLUX,
    FLUX2,
    HIDREAM,
    NEWER_FLUX,
    PIXART,
    QWEN,
    SD3,
    SVD,
    WAN,
    WAN_FROM_AN_IMAGE,
    assert_same,
    noise,
)
from workflow import loader, report

from trt_builder.core.errors import BadProfile
from trt_builder.hosts.comfyui import running
from trt_builder.models.accuracy import relative_error
from trt_builder.service.jobs import JOBS


@pytest.mark.parametrize("small", [FLUX, SD3, AURAFLOW, WAN], ids=lambda small: small.name)
def test_one_engine_serves_other_sizes_prompts_and_batches(small):
    model = small.load()
    small.build(model, max_width=96, max_frames=9 if small.frames > 1 else 0)
    fast = loader(model)
    for request in ({}, {"width": 88, "tokens": 5}, {"images": 3, "cfg": 2.0}, {"frames": 9}):
        assert_same(small.sample, fast, model, **request)


def test_svd():
    model = SVD.load()
    assert "-64x64x3-" in SVD.build(model)
    assert_same(SVD.sample, loader(model), model)


def test_wan_from_an_image():
    model, seen = WAN_FROM_AN_IMAGE.load(), SimpleNamespace(penultimate_hidden_states=noise(1, 7, 1280))
    WAN_FROM_AN_IMAGE.build(model)
    actual = assert_same(WAN_FROM_AN_IMAGE.sample, loader(model), model, clip_vision_output=seen)
    assert relative_error(actual, WAN_FROM_AN_IMAGE.sample(model)) > 0.05


def test_wan_with_a_timestep_for_each_frame():
    model = WAN.load()
    model.add_object_patch("process_timestep", lambda timestep, **conds: torch.stack([0 * timestep, timestep], 1))
    fast = loader(model, "build in background")
    WAN.sample(fast)
    finish_builds()
    assert_same(WAN.sample, fast, model)


def test_kontext():
    model = FLUX.load()
    FLUX.build(model, reference_images=1)
    actual = assert_same(FLUX.sample, loader(model), model, reference_latents=[noise(1, 16, 8, 8)])
    assert relative_error(actual, FLUX.sample(model)) > 0.01


@pytest.mark.parametrize(("small", "width"), [(PIXART, 512), (QWEN, 64)], ids=["PixArt", "Qwen-Image"])
def test_a_model_that_no_family_describes(small, width):
    model = small.load()
    assert (
        small.build(model, width=width, max_width=width + 32, node_id="6") == "auto"
        and "from its next image" in running.statuses["6"]
    )
    fast = loader(model)
    for request in ({}, {"tokens": 7}):
        assert_same(small.sample, fast, model, width=width, **request)


@NEWER_FLUX
@pytest.mark.parametrize(("small", "width"), [(CHROMA, 64), (FLUX2, 128)], ids=["Chroma", "Flux.2"])
def test_blocks_that_take_dataclasses(small, width):
    model = small.load()
    small.build(model, width=width, height=width)
    fast = loader(model)
    assert_same(small.sample, fast, model, width=64, height=64)
    assert report(fast).plan_runs >= 3 * 4


@NEWER_FLUX
def test_blocks_that_plans_cannot_take_are_named_and_the_others_run():
    model = CHROMA.load()
    CHROMA.build(model)
    fast = loader(model)

    def with_an_object(arguments, hosts):
        return hosts["original_block"](arguments | {"vec": SimpleNamespace(**vars(arguments["vec"]))})

    fast.set_model_patch_replace(with_an_object, "dit", "single_block", 0)
    assert relative_error(CHROMA.sample(fast), CHROMA.sample(model)) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))
    assert "1 blocks ran in PyTorch: a value of the class SimpleNamespace" in str(report(fast))


@NEWER_FLUX
def test_an_architecture_that_cannot_be_built_is_not_tried_again_for_each_prompt(own_store):
    small, model = HIDREAM, HIDREAM.load()
    fast = loader(model, "build in background")
    small.sample(fast)
    (job,) = JOBS.of(own_store)
    job.ended.wait()
    for tokens in (7, 9):
        assert relative_error(small.sample(fast, tokens=tokens), small.sample(model, tokens=tokens)) < LATENT_TOLERANCE
        assert "None can be built. The model's code" in running.statuses["7"] and "again" not in running.statuses["7"]
    assert JOBS.of(own_store) == [job]


@pytest.mark.parametrize(
    ("small", "inputs", "said"),
    [
        (FLUX, {"frames": 5}, "Flux makes no video"),
        (WAN, {"frames": 8}, "Use 5 frames"),
        (WAN, {"reference_images": 1}, "takes no reference images"),
        (WAN, {"frames": 1001, "width": 1024, "height": 1024}, "exceed the limit"),
    ],
)
def test_a_profile_that_the_model_cannot_have(small, inputs, said):
    with pytest.raises(BadProfile, match=said):
        small.build(small.load(), **inputs)
