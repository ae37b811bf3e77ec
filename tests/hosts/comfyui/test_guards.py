"""A trace holds for the functions that ran and for the settings and options that were read, and for nothing else."""

import inspect
import sys

import pytest
import torch
import torch.nn.functional as F
from machine import LATENT_TOLERANCE, VISIBLE, assert_ran_on_plans, facts_of, finish_builds
from small_models import FLUX, WAN, WAN_FROM_AN_IMAGE, assert_same, noise
from workflow import assert_honoured, loader, report, sample
from zoo import ZOO

from trt_builder.core.reasons import Code
from trt_builder.models.accuracy import relative_error
from trt_builder.service.jobs import JOBS

pytestmark = pytest.mark.each_comfyui
KLEIN, KREA = ZOO["Flux.2"], ZOO["Krea 2"]


def learnt(architecture):
    """A model, and the loader's with an engine that has been checked."""
    model = architecture.load()
    architecture.sample(fast := loader(model, "build in background"))
    finish_builds()
    architecture.sample(fast)
    assert_ran_on_plans(report(fast))
    return model, fast


def built(small):
    small.build(model := small.load())
    return model


def negated(function):
    return lambda *args, **kwargs: -function(*args, **kwargs)


def replace_rope(patch):
    from comfy.quant_ops import ck

    patch.setattr(ck, "apply_rope", lambda q, k, rotations: (q, -k))


def replace_silu(patch):
    patch.setattr(F, "silu", negated(F.silu))


def replace_silu_by_another_of_pytorchs(patch):
    patch.setattr(F, "silu", F.relu6)


def replace_the_product(patch):
    linear = F.linear
    patch.setattr(F, "linear", lambda x, weight, bias=None: 1.5 * linear(x, weight, bias))


def replace_pytorchs_attention(patch):
    patch.setattr(F, "scaled_dot_product_attention", negated(F.scaled_dot_product_attention))


def replace_a_tensors_method(patch):
    chunk = torch.Tensor.chunk
    patch.setattr(torch.Tensor, "chunk", lambda *args, **kwargs: chunk(*args, **kwargs)[::-1], raising=False)


@pytest.mark.parametrize(
    ("replace", "named"),
    [
        (replace_rope, "apply_rope"),
        (replace_silu, "silu"),
        (replace_silu_by_another_of_pytorchs, None),
        (replace_the_product, "linear"),
        (replace_pytorchs_attention, "scaled_dot_product_attention"),
        (replace_a_tensors_method, "chunk"),
    ],
)
def test_a_function_that_is_replaced_after_the_build_is_honoured_and_named(replace, named, monkeypatch):
    model, fast = learnt(KLEIN)
    without, fast = KLEIN.sample(model), loader(model, "use PyTorch")
    with monkeypatch.context() as patch:
        replace(patch)
        expected = KLEIN.sample(model)
        assert relative_error(KLEIN.sample(fast), expected) < LATENT_TOLERANCE
        assert (
            named in facts_of(report(fast), Code.FUNCTION_REPLACED)
            if named
            else Code.BLOCKS_SET_ASIDE in report(fast).codes
        )
        assert relative_error(expected, without) > 0.01
    finish_builds()
    assert_same(KLEIN.sample, fast, model)


def test_a_replaced_function_costs_only_the_layers_that_call_it(monkeypatch):
    model, fast = learnt(KLEIN)
    without = KLEIN.sample(model)
    replace_silu(monkeypatch)
    KLEIN.sample(fast)
    finish_builds()
    assert_honoured(fast, KLEIN.sample(fast), KLEIN.sample(model), without)
    assert not report(fast).notes and Code.FUNCTION_REPLACED(__name__, "silu") in report(fast).eager_work


def test_a_function_that_a_wrapper_replaces_in_some_steps(monkeypatch):
    def patched(model):
        def wrapper(executor, x, timestep, *args, **kwargs):
            with monkeypatch.context() as patch:
                if timestep[0] < 0.9:
                    replace_rope(patch)
                return executor(x, timestep, *args, **kwargs)

        (clone := model.clone()).add_wrapper("diffusion_model", wrapper)
        return clone

    model = built(FLUX)
    fast = patched(loader(model, "use PyTorch"))
    for _ in range(2):
        assert relative_error(FLUX.sample(fast), FLUX.sample(patched(model))) < LATENT_TOLERANCE
        assert report(fast).engines and "apply_rope" in facts_of(report(fast), Code.FUNCTION_REPLACED)


def test_a_function_that_is_replaced_under_a_unet(model, monkeypatch):
    without = sample(fast := loader(model, "use PyTorch"))
    with monkeypatch.context() as patch:
        patch.setattr(F, "gelu", negated(F.gelu))
        assert relative_error(sample(fast), expected := sample(model)) < LATENT_TOLERANCE
        assert relative_error(expected, without) > VISIBLE and "gelu" in facts_of(report(fast), Code.FUNCTION_REPLACED)
    assert_same(sample, fast, model)


def test_a_setting_counts_only_if_the_block_reads_it(shared_store):
    model = built(WAN)
    jobs, blocks, without = JOBS.of(shared_store), model.model.diffusion_model.blocks, WAN.sample(model)
    for number, block in enumerate(blocks):
        block.noted_by_a_node = number
    assert_same(WAN.sample, fast := loader(model), model)
    assert JOBS.of(shared_store) == jobs
    blocks[1].cross_attn.num_heads = 6
    assert_honoured(fast, WAN.sample(fast), WAN.sample(model), without)
    assert not report(fast).notes


def test_a_note_of_the_step_on_each_block_costs_neither_a_build_nor_a_binding(shared_store):
    def wrapper(executor, x, timestep, *args, **kwargs):
        for block in executor.class_obj.blocks:
            block.step = block._step = block.self_attn.step = timestep[0].item()
        return executor(x, timestep, *args, **kwargs)

    assert_same(WAN.sample, fast := loader(model := built(WAN)), model)
    fast.add_wrapper("diffusion_model", wrapper)
    WAN.sample(fast, steps=1)
    jobs, bindings = JOBS.of(shared_store), fast.get_attachment("trt_builder").network.executor.bindings
    seen = []
    WAN.sample(fast, on_step=lambda step: seen.append(list(bindings.values())))
    assert_ran_on_plans(report(fast))
    assert not report(fast).reasons and JOBS.of(shared_store) == jobs and seen[0] == seen[1] == seen[2] != []


def test_an_option_counts_only_if_the_block_reads_it(shared_store):
    def with_options(model, **options):
        (clone := model.clone()).model_options["transformer_options"].update(options)
        return clone

    model = built(WAN)
    jobs, unread = JOBS.of(shared_store), {"of_a_pack": [object(), print], "patches": {"unknown_patch": [print]}}
    assert_same(WAN.sample, with_options(loader(model), **unread), model)
    assert JOBS.of(shared_store) == jobs
    read = {"patches": {"attn2_patch": [lambda given: -given["x"]]}}
    WAN.sample(fast := with_options(loader(model), **read))
    assert_honoured(fast, WAN.sample(fast), WAN.sample(with_options(model, **read)), WAN.sample(model))


def test_a_patch_that_keeps_state_in_the_options_finds_it_again_while_it_is_learnt(own_store):
    def patched(model):
        def patch(given):
            (seen := given["transformer_options"]["seen"]["calls"]).append(None)
            return given["x"] * len(seen)

        (clone := model.clone()).set_model_attn2_patch(patch)
        clone.model_options["transformer_options"]["seen"] = {"calls": [], "by": patch}
        return clone

    model = WAN.load()
    actual = WAN.sample(patched(loader(model, "build in background")))
    JOBS.cancel_all(own_store)
    assert relative_error(actual, WAN.sample(patched(model))) < LATENT_TOLERANCE


def test_an_attention_that_forbids_low_precision_gets_full_precision(monkeypatch):
    """The host's own function for Sage runs. The library needs a card, so one that shows in the image stands in."""
    from comfy.ldm.modules import attention

    def sageattn(q, k, v, tensor_layout, **settings):
        axes = (1, 2) if tensor_layout == "NHD" else (1, 1)
        return -F.scaled_dot_product_attention(*(x.transpose(*axes) for x in (q, k, v))).transpose(*axes)

    monkeypatch.setattr(attention, "sageattn", sageattn, raising=False)
    monkeypatch.setattr("trt_builder.runtime.guards.code._LIBRARIES", ("/",))
    from comfy.clip_vision import Output

    (image := Output()).penultimate_hidden_states = noise(1, 5, 1280)
    model, request = WAN_FROM_AN_IMAGE.load(), {"clip_vision_output": image}
    (sage := model.clone()).set_model_optimized_attention(attention.attention_sage)
    WAN_FROM_AN_IMAGE.sample(fast := loader(sage, "build in background"), **request)
    finish_builds()
    assert_same(WAN_FROM_AN_IMAGE.sample, fast, sage, **request)
    assert not report(fast).within_blocks


def test_a_wrapper_finds_the_blocks_own_signature():
    def patched(model):
        def wrapper(executor, *args, **kwargs):
            found = [inspect.signature(block.forward).parameters for block in executor.class_obj.blocks]
            return executor(*args, **kwargs) * (-1) ** all("transformer_options" in each for each in found)

        (clone := model.clone()).add_wrapper("diffusion_model", wrapper)
        return clone

    model, fast = learnt(KREA)
    assert_honoured(fast, KREA.sample(patched(fast)), KREA.sample(patched(model)), KREA.sample(model))


def test_a_debuggers_hook_is_left_as_it_was():
    def hook(*args):
        return None

    fast, before = loader(built(FLUX)), sys.gettrace()
    sys.settrace(hook)
    try:
        FLUX.sample(fast, steps=1)
        assert sys.gettrace() is hook and report(fast).plan_runs
    finally:
        sys.settrace(before)
