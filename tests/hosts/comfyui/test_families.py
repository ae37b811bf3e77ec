"""Flux, SD 3, AuraFlow, SVD and Wan, and models that no family describes, against ComfyUI alone."""

from types import SimpleNamespace

import pytest
import torch
from machine import LATENT_TOLERANCE, assert_ran_on_plans, finish_builds
from small_models import (
    AURAFLOW,
    CHROMA,
    FLUX,
    PIXART,
    QWEN,
    SD3,
    SVD,
    WAN,
    WAN_FROM_AN_IMAGE,
    assert_same,
    noise,
    with_int8_blocks,
)
from workflow import loader, report

from trt_builder.cli import main
from trt_builder.core.errors import BadProfile
from trt_builder.core.reasons import Code
from trt_builder.hosts.comfyui.adapters import building
from trt_builder.hosts.comfyui.panel.node_texts import text_of
from trt_builder.models.accuracy import relative_error
from trt_builder.service.jobs import JOBS


@pytest.mark.parametrize("small", [FLUX, SD3, AURAFLOW, WAN], ids=lambda small: small.name)
def test_one_engine_serves_other_sizes_prompts_and_batches(small, own_store):
    model = small.load()
    small.build(model)
    fast = loader(model)
    for request in ({}, {"width": 88, "tokens": 5}, {"images": 3, "cfg": 2.0}, {"frames": 9}):
        assert_same(small.sample, fast, model, **request)
    assert not any(job.request.examples for job in JOBS.of(own_store)), "the first build had all that was needed"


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


def test_a_loader_keeps_to_the_engine_that_was_last_built_for_it():
    model = FLUX.load()
    fast = loader(model)
    for inputs in ({}, {"reference_images": 1}):
        name = FLUX.build(model, **inputs)
        for _ in range(2):
            assert_same(FLUX.sample, fast, model, tokens=5)
            assert list(report(fast).engines) == [name]


def test_a_model_that_no_family_describes_is_built_from_its_next_image(own_store):
    model = PIXART.load()
    assert PIXART.build(model, node_id="6") == "auto" and "from its next image" in text_of("6")
    fast = loader(model)
    for request in ({}, {"tokens": 7}):
        assert_same(PIXART.sample, fast, model, width=512, **request)
    assert [PIXART.build(model)] == list(own_store.names())


def test_blocks_that_cannot_be_traced_are_named_and_the_others_run():
    class Unknown:
        def __init__(self, vec):
            vars(self).update(vars(vec))

    def with_an_object(arguments, hosts):
        return hosts["original_block"](arguments | {"vec": Unknown(arguments["vec"])})

    model = CHROMA.load()
    fast = loader(model, "build in background")
    fast.set_model_patch_replace(with_an_object, "dit", "single_block", 0)
    CHROMA.sample(fast)
    finish_builds()
    assert relative_error(CHROMA.sample(fast), CHROMA.sample(model)) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))
    assert Code.LEFT_OUT("1 block", Code.UNKNOWN_OBJECT("scale of an argument")) in report(fast).reasons


def test_an_architecture_that_cannot_be_built_is_not_tried_again_for_each_prompt(own_store):
    model = QWEN.load()
    for block in model.model.diffusion_model.transformer_blocks:
        block.added_by_a_node = torch.nn.Identity()
    fast = loader(model, "build in background")
    QWEN.sample(fast)
    (job,) = JOBS.of(own_store)
    job.ended.wait()
    for tokens in (7, 9):
        assert relative_error(QWEN.sample(fast, tokens=tokens), QWEN.sample(model, tokens=tokens)) < LATENT_TOLERANCE
        assert Code.CANNOT_BUILD in report(fast).codes and Code.BUILD_FAILED not in report(fast).codes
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


def test_the_graphs_command_prints_an_engines_blocks(shared_store, capsys):
    name = WAN.build(WAN.load())
    capsys.readouterr()
    assert main(["graphs", name]) == 0
    text = capsys.readouterr().out
    assert "# Block: blocks.0" in text and "trt_builder.linear(block, 'self_attn.q', " in text
    compile(text, "printed", "exec")
    assert main(["graphs", "no-such-engine"]) == 1 and "no engine named" in capsys.readouterr().err


@pytest.mark.parametrize("int8", [False, True])
def test_a_model_is_described_once_on_its_way_through_the_loader(int8, monkeypatch):
    model, described, describe = WAN.load(), [], building.describe
    model = with_int8_blocks(model) if int8 else model
    monkeypatch.setattr(building, "describe", lambda *given: described.append(given[0]) or describe(*given))
    assert loader(model, precision="int8" if int8 else "default") is not model and described == [model]
