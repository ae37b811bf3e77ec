"""Step caches and attention functions keep the plans, and ComfyUI's own keep the CUDA graph too."""

import functools
from contextlib import nullcontext

import pytest
import torch
from machine import LATENT_TOLERANCE, ON_GPU, assert_ran_on_plans
from small_models import FLUX, WAN, assert_same
from workflow import assert_honoured, loader, report, sample

from trt_builder.bench.fixtures import comfyui_workflows
from trt_builder.core.overrides import replaced
from trt_builder.core.reasons import Code
from trt_builder.cuda import graphed
from trt_builder.models.accuracy import relative_error
from trt_builder.runtime.guards.streams import keeps_to_the_stream


def lazy_cache(model, threshold):
    from comfy_extras.nodes_easycache import LazyCacheNode

    return LazyCacheNode.execute(model, threshold, 0.15, 0.95, False).args[0]


@pytest.mark.parametrize("threshold", [0.0, 50.0])
@pytest.mark.parametrize("cache", [comfyui_workflows.with_easy_cache, lazy_cache])
def test_each_step_that_a_cache_runs_is_one_graph(model, cache, threshold):
    expected = sample(cache(model, threshold), steps=8)
    for fast in (cache(loader(model), threshold), loader(cache(model, threshold))):
        assert relative_error(sample(fast, steps=8), expected) < LATENT_TOLERANCE
        assert_ran_on_plans(report(fast))
        assert report(fast).replays == report(fast).engines.total() and not report(fast).notes
        assert (report(fast).replays < 8) == bool(threshold)


def test_easy_cache_on_a_transformer():
    FLUX.build(flux := FLUX.load())
    fast = comfyui_workflows.with_easy_cache(loader(flux), 50.0)
    assert_same(FLUX.sample, fast, comfyui_workflows.with_easy_cache(flux, 50.0), steps=8)
    assert report(fast).block_replays == 4 * report(fast).engines.total() < 4 * 8


@pytest.fixture
def marked_attention(monkeypatch):
    """One of the host's own functions, whose result we can tell from any other's."""
    from comfy.ldm.modules import attention

    real = attention.efficient_dot_product_attention
    monkeypatch.setattr(attention, "efficient_dot_product_attention", lambda *a, **k: -real(*a, **k))
    monkeypatch.setattr("trt_builder.runtime.guards.code._LIBRARIES", ("/",))  # The mark is no pack's patch.
    return attention.attention_sub_quad


def choose(how, model, function, monkeypatch):
    if how == "flag":
        for module in ("modules.attention", "flux.math", "wan.model"):
            monkeypatch.setattr(f"comfy.ldm.{module}.optimized_attention", function)
        return model
    (clone := model.clone()).set_model_optimized_attention(function)
    return clone


@pytest.mark.parametrize("how", ["node", "flag"])
@pytest.mark.parametrize("width", [64, 88], ids=["tuned", "untuned"])
def test_the_hosts_attention_is_captured_with_a_unet(model, marked_attention, monkeypatch, how, width):
    fast = loader(model)
    without, plans = sample(fast, width=width), report(fast).plan_runs
    fast, plain = (choose(how, each, marked_attention, monkeypatch) for each in (fast, model))
    assert_honoured(fast, sample(fast, width=width), sample(plain, width=width), without)
    assert report(fast).replays == 3 and report(fast).plan_runs == plans and not report(fast).notes


@pytest.mark.parametrize("how", ["node", "flag"])
@pytest.mark.parametrize("small", [FLUX, WAN], ids=lambda small: small.name)
def test_the_hosts_attention_is_captured_with_a_transformers_block(small, marked_attention, monkeypatch, how):
    small.build(model := small.load())
    without = small.sample(fast := loader(model))
    counts = report(fast).plan_runs, report(fast).block_replays
    fast, plain = (choose(how, each, marked_attention, monkeypatch) for each in (fast, model))
    assert_honoured(fast, small.sample(fast), small.sample(plain), without)
    assert (report(fast).plan_runs, report(fast).block_replays) == counts and not report(fast).notes


@pytest.mark.parametrize("name", ["basic", "split", "sub_quad"])
def test_no_attention_asks_the_card_for_its_memory_during_a_capture(model, monkeypatch, name):
    from comfy import model_management
    from comfy.ldm.modules import attention

    real, capture, askers = model_management.get_free_memory, graphed.capture, []
    monkeypatch.setattr(graphed, "capture", lambda *a: askers.append(model_management.get_free_memory) or capture(*a))
    function = getattr(attention, f"attention_{name}")
    fast, plain = (choose("node", each, function, monkeypatch) for each in (loader(model), model))
    assert_same(sample, fast, plain)
    assert report(fast).replays == 3 and askers and real not in askers


def on_the_default_stream(real, query, *args, **kwargs):
    """As SageAttention 2."""
    with torch.cuda.stream(torch.cuda.default_stream()) if ON_GPU else nullcontext():
        return -real(query, *args, **kwargs)


def waiting_for_the_card(real, query, *args, **kwargs):
    return real(query, *args, **kwargs) * -query.new_ones(()).item()


@pytest.mark.parametrize("kernel", [on_the_default_stream, waiting_for_the_card])
@pytest.mark.parametrize("small", [None, WAN], ids=["unet", WAN.name])
def test_an_attention_that_no_graph_can_hold_keeps_the_plans(request, monkeypatch, small, kernel):
    from comfy.ldm.modules import attention

    if small:
        small.build(model := small.load())
    model, render = (model, small.sample) if small else (request.getfixturevalue("model"), sample)
    without, plans = render(fast := loader(model)), report(fast).plan_runs
    real = attention.efficient_dot_product_attention
    monkeypatch.setattr(attention, "efficient_dot_product_attention", lambda *a, **k: kernel(real, *a, **k))
    monkeypatch.setattr("trt_builder.runtime.guards.code._LIBRARIES", ("/",))
    probe = keeps_to_the_stream.__wrapped__ if ON_GPU else lambda *_: False  # The CPU has no streams.
    monkeypatch.setattr("trt_builder.runtime.network.keeps_to_the_stream", functools.cache(probe))
    fast, plain = (choose("flag", each, attention.attention_sub_quad, monkeypatch) for each in (fast, model))
    assert_honoured(fast, render(fast), render(plain), without)
    assert report(fast).plan_runs >= plans and not report(fast).replays + report(fast).block_replays
    assert Code.ATTENTION_NOT_CAPTURED in report(fast).codes


def test_int8_attention(model):
    if comfyui_workflows.with_int8_attention(model) is None:
        pytest.skip("ComfyUI's INT8 attention needs a GPU.")
    fast = comfyui_workflows.with_int8_attention(loader(model))
    assert relative_error(sample(fast), sample(comfyui_workflows.with_int8_attention(model))) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))
    assert report(fast).replays == 3 and not report(fast).notes


class Cached(torch.nn.Module):
    """Stands for a whole list of blocks, and calls every other one."""

    def __init__(self, blocks):
        super().__init__()
        self.blocks = blocks

    def forward(self, x, **arguments):
        for block in self.blocks[::2]:
            x = block(x, **arguments)
        return x


def swapping_the_list(model, network):
    def wrapper(apply, step):
        with replaced(network, _modules=network._modules | {"blocks": torch.nn.ModuleList([Cached(network.blocks)])}):
            return apply(step["input"], step["timestep"], **step["c"])

    model.set_model_unet_function_wrapper(wrapper)


def calling_the_blocks(model, network):
    def wrapper(apply, step):
        latent, conds = step["input"].to(network.dtype), step["c"]
        return step["input"] - network.forward_orig_of_that_pack(latent, step["timestep"], conds["c_crossattn"])

    network.forward_orig_of_that_pack = lambda x, t, context: network._forward(x, t, context.to(x.dtype))
    model.set_model_unet_function_wrapper(wrapper)


@pytest.mark.parametrize("cache", [swapping_the_list, calling_the_blocks])
def test_the_blocks_that_a_wrapper_calls_run_on_plans(cache):
    WAN.build(model := WAN.load())
    fast, plain = loader(model), model.clone()
    for each in (fast, plain):
        cache(each, model.model.diffusion_model)
    assert_honoured(fast, WAN.sample(fast), WAN.sample(plain), WAN.sample(model))
    assert report(fast).plan_runs == 3 * 3 * (1 if cache is swapping_the_list else 2)


def test_the_blocks_of_a_unet_that_a_wrapper_calls_run_on_plans(model):
    """As DeepCache does, which has a forward of its own."""
    network = model.model.diffusion_model

    def wrapper(apply, step):
        from comfy.ldm.modules.diffusionmodules.openaimodel import forward_timestep_embed, timestep_embedding

        h, conds = step["input"].to(network.dtype), step["c"]
        time = network.time_embed(timestep_embedding(step["timestep"], network.model_channels).to(h.dtype))
        for block in network.input_blocks[:2]:
            h = forward_timestep_embed(block, h, time, conds["c_crossattn"].to(h.dtype), conds["transformer_options"])
        return network.out(h).float()

    fast, plain = loader(model), model.clone()
    for each in (fast, plain):
        each.set_model_unet_function_wrapper(wrapper)
    assert_honoured(fast, sample(fast), sample(plain), sample(model))
    assert report(fast).plan_runs >= 3 * 6
