"""Patches inside a traced block run as the host's Python, once each, between parts that stay on plans."""

import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from machine import LATENT_TOLERANCE, assert_ran_on_plans, finish_builds, no_tensor_left_to_the_collector
from small_models import FLUX, FLUX2, QWEN, WAN, WIDTH, assert_same, block_lora, noise, with_int8_blocks
from workflow import assert_honoured, loader, report
from zoo import ZOO

from trt_builder.core.reasons import Code
from trt_builder.models.accuracy import LATENT_LIMIT, relative_error
from trt_builder.runtime import dispatch
from trt_builder.service.jobs import JOBS
from trt_builder.store import traces


def built(small):
    model = small.load()
    small.build(model)
    return model


@pytest.fixture(scope="module")
def kjnodes(comfyui_root):
    if not (file := comfyui_root.with_name("ComfyUI-KJNodes") / "nodes" / "model_optimization_nodes.py").exists():
        pytest.skip("COMFYUI-KJNODES IS ABSENT, so it was not tested. Check it out beside ComfyUI.")
    spec = importlib.util.spec_from_file_location("kjnodes", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def assert_stays_on_plans(small, patch, changes_the_image=True, **request):
    """The first image may have to teach the engine the patch."""
    model = built(small)
    without, expected = small.sample(model, **request), small.sample(patch(model), **request)
    fast = patch(loader(model, "use PyTorch"))
    assert relative_error(small.sample(fast, **request), expected) < LATENT_TOLERANCE
    finish_builds()
    for _ in range(2):  # With the check, and without.
        assert_honoured(fast, small.sample(fast, **request), expected, without if changes_the_image else 0 * without)
        assert not report(fast).notes
    return fast


def with_attention(function):
    def patch(model):
        clone = model.clone()
        clone.model_options["transformer_options"]["optimized_attention_override"] = function
        return clone

    return patch


def test_another_packs_attention_needs_no_build_and_runs_as_often_as_without_us(own_store):
    calls = []
    patch = with_attention(lambda attend, *args, **kwargs: calls.append(1) or -attend(*args, **kwargs))
    fast = assert_stays_on_plans(FLUX, patch)
    assert len(calls) == 4 * 3 * 4 and not report(fast).block_replays
    assert not any(job.request.examples for job in JOBS.of(own_store))
    with no_tensor_left_to_the_collector():
        FLUX.sample(fast)


def test_an_attention_that_is_replaced_under_the_models_own_name(monkeypatch):
    from comfy.ldm.flux import math

    model, attend = built(FLUX), math.optimized_attention
    fast, without = loader(model), FLUX.sample(model)
    FLUX.sample(fast)
    monkeypatch.setattr(math, "optimized_attention", lambda *args, **kwargs: -attend(*args, **kwargs))
    assert_honoured(fast, FLUX.sample(fast), FLUX.sample(model), without)
    assert not report(fast).notes


def test_a_failure_after_a_call_out_does_not_run_it_again(monkeypatch):
    calls, compute = [], dispatch.Dispatch._compute
    patch = with_attention(lambda attend, *args, **kwargs: calls.append(1) or -attend(*args, **kwargs))
    model = built(FLUX)
    fast, expected = patch(loader(model, "use PyTorch")), FLUX.sample(patch(model))
    FLUX.sample(fast)

    def failing(self, choice, part, block, inputs):
        if choice.title == "part2":
            raise RuntimeError("The plan broke.")
        return compute(self, choice, part, block, inputs)

    monkeypatch.setattr(dispatch.Dispatch, "_compute", failing)
    assert relative_error(FLUX.sample(fast), expected) < LATENT_TOLERANCE
    assert len(calls) == 3 * 3 * 4 and Code.BLOCKS_SET_ASIDE("RuntimeError: The plan broke.") in report(fast).reasons


def test_comfyuis_normalized_attention_guidance():
    from comfy_extras.nodes_nag import NAGuidance

    assert_stays_on_plans(FLUX, lambda model: NAGuidance.execute(model, 5.0, 0.5, 1.5)[0])


@pytest.mark.thorough
def test_comfyuis_cache_of_reference_keys():
    """The first step has the reference's tokens. In the others, the patch gives more keys than it is given."""
    from comfy_extras.nodes_flux import FluxKVCache

    reference = {"reference_latents": [noise(1, 128, 4, 6)]}
    assert_stays_on_plans(FLUX2, lambda model: FluxKVCache.execute(model)[0], False, **reference)


def test_a_bypass_lora():
    import comfy.sd

    def patch(model):
        return comfy.sd.load_bypass_lora_for_models(model, None, block_lora(model), 1.0, 0)[0]

    assert Code.METHOD_REPLACED in report(assert_stays_on_plans(WAN, patch)).codes


@pytest.mark.each_comfyui
def test_a_bypass_lora_on_h3_in_int8_leaves_the_products_on_plans(bound):
    import comfy.sd

    h3 = ZOO["MiniMax H3"]
    lora, model = block_lora(h3.load()), with_int8_blocks(h3.load())
    fast, slow = (
        comfy.sd.load_bypass_lora_for_models(x, None, lora, 1.0, 0)[0]
        for x in (loader(model, "build in background"), model)
    )
    h3.sample(fast)
    finish_builds()
    for _ in range(2):
        actual, expected = h3.sample(fast), h3.sample(slow)
        assert_ran_on_plans(report(fast))
        assert not report(fast).left_out and relative_error(actual, expected) < LATENT_LIMIT
    assert relative_error(actual, h3.sample(model)) > 3 * relative_error(actual, expected)
    weights = model.model.diffusion_model.blocks[0].state_dict()
    assert (
        {name for name, dtype in bound.items() if dtype == torch.int8}
        >= {x for x in weights if weights[x].dtype == torch.int8}
        != set()
    )


def test_a_method_that_is_replaced_on_a_block_costs_only_that_method():
    from types import MethodType

    def patch(model):
        def modulate(block, *args):
            return tuple(-each for each in type(block)._modulate(block, *args))

        clone, block = model.clone(), model.model.diffusion_model.transformer_blocks[0]
        clone.add_object_patch("diffusion_model.transformer_blocks.0._modulate", MethodType(modulate, block))
        return clone

    model = QWEN.load()
    expected, without, fast = QWEN.sample(patch(model)), QWEN.sample(model), patch(loader(model, "build in background"))
    QWEN.sample(fast)
    finish_builds()
    assert_honoured(fast, QWEN.sample(fast), expected, without)
    assert not report(fast).left_out and Code.METHOD_REPLACED("the layer", "_modulate") in report(fast).reasons


def test_kjnodes_guidance_leaves_no_mark_once_it_is_taken_out(kjnodes, monkeypatch, own_store):
    monkeypatch.setattr("comfy.model_management.unet_dtype", lambda: WAN.load().model.get_dtype())
    fast = loader(model := built(WAN), "use PyTorch")
    WAN.sample(kjnodes.WanVideoNAG().patch(fast, [[noise(1, 12, WIDTH, seed=9), {}]], 11.0, 0.25, 2.5)[0])
    finish_builds()
    engines = own_store.engines()
    for plain in (fast, loader(model, "use PyTorch")):
        assert_same(WAN.sample, plain, model)
        assert not report(plain).reasons
    finish_builds()
    assert own_store.engines() == engines


def test_builds_come_to_an_end_for_a_patch_whose_result_keeps_changing(own_store, monkeypatch):
    def with_a_hook(model, hook):
        (clone := model.clone()).add_object_patch("diffusion_model.blocks.0.cross_attn._forward_hooks", {0: hook})
        return clone

    def changing(layer, given, result):
        ranks.append(len(ranks) % 4)
        return result.mean() * result.new_ones([1] * ranks[-1])

    monkeypatch.setattr(traces, "MAX_ALIKE", 2)
    model, ranks = built(WAN), []
    fast, expected = with_a_hook(loader(model, "use PyTorch"), changing), WAN.sample(with_a_hook(model, changing))
    for _ in range(3):
        assert relative_error(WAN.sample(fast), expected) < LATENT_TOLERANCE
        finish_builds()
    engines, codes = own_store.engines(), set()
    for _ in range(4):
        assert relative_error(WAN.sample(fast), expected) < LATENT_TOLERANCE and not JOBS.pending(own_store)
        assert report(fast).plan_runs
        codes |= report(fast).codes
    assert own_store.engines() == engines and Code.TOO_MANY_TRACES in codes
    assert_same(WAN.sample, loader(model), model)


def test_kjnodes_sage_patch(kjnodes, monkeypatch):
    """SageAttention itself needs a card, so a function that shows in the image stands in for that library.

    The patch rounds to float16. Guidance would magnify that until ComfyUI missed the tolerance against itself.
    """
    calls = []

    def sageattn(q, k, v, tensor_layout, **settings):
        axes = (1, 2) if tensor_layout == "NHD" else (1, 1)
        calls.append(1)
        return -F.scaled_dot_product_attention(*(x.float().transpose(*axes) for x in (q, k, v))).transpose(*axes).to(q)

    monkeypatch.setitem(sys.modules, "sageattention", SimpleNamespace(sageattn=sageattn))
    assert_stays_on_plans(WAN, lambda model: kjnodes.PathchSageAttentionKJ().patch(model, "auto")[0], cfg=1.0)
    assert len(calls) == 4 * 3 * 2 * 2


def test_kjnodes_guidance_and_chunked_feed_forward(kjnodes, monkeypatch):
    monkeypatch.setattr("comfy.model_management.unet_dtype", lambda: WAN.load().model.get_dtype())

    def patch(model):
        (guided,) = kjnodes.WanVideoNAG().patch(model, [[noise(1, 12, WIDTH, seed=9), {}]], 11.0, 0.25, 2.5)
        return kjnodes.WanChunkFeedForward.execute(guided, 2, 1)[0]

    assert_stays_on_plans(WAN, patch)


def test_a_hook_that_a_wrapper_sets_for_one_call():
    def patch(model):
        def wrapper(executor, *args, **kwargs):
            with executor.class_obj.single_blocks[0].linear2.register_forward_hook(lambda layer, x, y: -y):
                return executor(*args, **kwargs)

        clone = model.clone()
        clone.add_wrapper("diffusion_model", wrapper)
        return clone

    assert_stays_on_plans(FLUX, patch)


def test_a_patch_that_writes_into_what_it_is_given_never_spoils_the_image():
    def patch(model):
        def hook(layer, given):
            given[0].mul_(torch.tensor(-1.0))  # The block goes on to add this very tensor to its result.

        clone = model.clone()
        clone.add_object_patch("diffusion_model.blocks.0.norm3._forward_pre_hooks", {0: hook})
        return clone

    model = built(WAN)
    without, expected, fast = WAN.sample(model), WAN.sample(patch(model)), patch(loader(model))
    for _ in range(2):
        assert_honoured(fast, WAN.sample(fast), expected, without)
