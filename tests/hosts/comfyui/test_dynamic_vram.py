"""Weights that are borrowed from ComfyUI's pages: on the real allocator with a GPU, and else on `paging`."""

import gc
import math
import weakref
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from machine import DTYPE, LATENT_TOLERANCE, ON_GPU, assert_ran_on_plans
from paging import is_pinned, pages_of
from safetensors.torch import load_file, save_file
from small_models import LOADABLE_FLUX, LOADABLE_WAN, assert_same, with_block_lora
from test_block_features import timed_at
from workflow import (
    CPU,
    assert_honoured,
    build,
    load_checkpoint,
    loader,
    lora_file,
    node,
    prompt,
    report,
    sample,
    with_lora,
)

from trt_builder.bench.fixtures import comfyui_unets
from trt_builder.bench.fixtures.comfyui_vaes import seeded_vae
from trt_builder.bench.fixtures.quantised_files import in_scaled_fp8
from trt_builder.core.precisions import PRECISIONS
from trt_builder.graph.options import options_in
from trt_builder.hosts.comfyui.headless import load_diffusion_model
from trt_builder.models.accuracy import relative_error
from trt_builder.runtime.block import replays
from trt_builder.runtime.dispatch import Dispatch
from trt_builder.runtime.executor import Executor
from trt_builder.weights.seeded import seeded_tensor

FLUX, WAN = LOADABLE_FLUX, LOADABLE_WAN


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    with torch.inference_mode():
        weights = {x.name: x.load(torch.bfloat16).model.diffusion_model.cpu().state_dict() for x in (FLUX, WAN)}
        weights["fp8"] = in_scaled_fp8(weights[FLUX.name], full_precision_matrix_mult=True)
    for name, tensors in weights.items():
        save_file(tensors, folder / f"{name}.safetensors")
    return lambda name: load_diffusion_model(folder / f"{name}.safetensors")


@pytest.fixture
def unet(dynamic_vram, checkpoint_file):
    build(model := load_checkpoint(checkpoint_file))
    assert model.is_dynamic()
    return model


@pytest.fixture(params=["unet", FLUX.name, WAN.name])
def case(request, dynamic_vram, files, monkeypatch):
    """A model, how it is sampled, and how it gets a LoRA."""
    timed_at(monkeypatch, 0)  # Blocks get graphs at once.
    if request.param == "unet":
        return request.getfixturevalue("unet"), sample, with_lora
    small = FLUX if request.param == FLUX.name else WAN
    small.build(model := files(small.name))
    assert model.is_dynamic()
    return model, small.sample, with_block_lora


def hold_to(model, share, monkeypatch):
    """From each load on, only that share of the blocks' layers gets pages."""
    pages, starts = pages_of(model), {path: x._v[1] for path, x in model.model.named_modules() if hasattr(x, "_v")}
    page = 32 << 20 if ON_GPU else 1
    of_blocks = sorted(start for path, start in starts.items() if "blocks." in path)
    size = (of_blocks[int(share * len(of_blocks))] - min(starts.values())) // page * page
    prioritize = pages.prioritize
    monkeypatch.setattr(pages, "prioritize", lambda: (prioritize(), pages.set_watermark(size)))


def test_the_hosts_own_weights_are_read_where_they_lie(case, monkeypatch):
    """The files are in BF16, and the host computes Wan in another type."""
    (model, render, _), compute, read = case, Dispatch._compute, set()

    def noting(self, choice, part, block, inputs):
        read.update(weight.data_ptr() for weight in part.weights(block).values() if weight.nbytes > 16 << 10)
        return compute(self, choice, part, block, inputs)

    monkeypatch.setattr(Dispatch, "_compute", noting)
    monkeypatch.setattr(type(model), "get_non_dynamic_delegate", lambda *_: pytest.fail("A copy was made."))
    monkeypatch.setattr(replays, "copy_ms", lambda size, device: math.inf)  # A shared graph reads copies.
    fast = loader(model)
    assert fast.model is model.model and fast.is_dynamic()
    render(fast)
    assert_same(render, fast, model)
    assert read and read <= {layer._v_weight.data_ptr() for layer in model.model.modules() if hasattr(layer, "_v")}
    assert report(fast).replays + report(fast).block_replays >= 3 and not is_pinned(model)


def test_a_change_of_loras_keeps_the_graphs(case, monkeypatch):
    model, render, lora = case
    expected = [render(lora(model, strength)) for strength in (1.0, -0.5)]
    fast, without = loader(model), render(model)
    assert relative_error(render(fast), without) < LATENT_TOLERANCE
    monkeypatch.setattr(replays.Replays, "choose", lambda *_: replays.SHARED)  # No block earns its own meanwhile.
    monkeypatch.setattr(Executor, "_capture", lambda *_: pytest.fail("A graph was captured again."))
    assert_honoured(fast, render(lora(fast, 1.0)), expected[0], without)
    before = loader(lora(model, -0.5))
    assert_honoured(before, render(before), expected[1], without)
    assert relative_error(render(fast), without) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))


def test_pages_that_are_evicted_between_steps_are_filled_again(case):
    model, render, lora = case
    expected, fast, freed = render(lora(model)), lora(loader(model)), []

    def evict(step):
        freed.append(pages_of(model).free_memory(1 << 40))
        pages_of(model).prioritize()

    assert relative_error(render(fast, on_step=evict), expected) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))
    assert all(freed) and not report(fast).streamed


@pytest.mark.each_comfyui
@pytest.mark.parametrize("share", [0.0, 0.6])
def test_a_model_larger_than_the_card(case, monkeypatch, share):
    model, render, lora = case
    fast = loader(model)
    expected = render(fast), render(lora(model))
    hold_to(model, share, monkeypatch)
    for each, truth in zip((fast, lora(fast)), expected, strict=True):
        assert relative_error(render(each), truth) < LATENT_TOLERANCE
        assert_ran_on_plans(report(fast))
        assert report(fast).streamed and not report(fast).notes and not is_pinned(model)


@pytest.mark.parametrize("share", [None, 0.6])
def test_the_host_prefetches_only_until_a_call_has_run_on_plans(dynamic_vram, files, monkeypatch, share):
    def noting(executor, *args, **kwargs):
        asked.append(options_in(args, kwargs)["prefetch_dynamic_vbars"])
        return executor(*args, **kwargs)

    FLUX.build(model := files(FLUX.name))
    fast, asked = loader(model), []
    fast.add_wrapper_with_key("diffusion_model", "noting", noting)
    FLUX.sample(fast)
    if share:
        hold_to(model, share, monkeypatch)
    assert_same(FLUX.sample, fast, model)
    assert asked == [True] + [False] * 5


@pytest.mark.parametrize("share", [1, 0.5, 0])
@pytest.mark.parametrize("where", ["transfer", "merge", "plan"])
def test_no_page_stays_pinned_after_an_error_or_a_cancel(case, monkeypatch, share, where):
    from comfy import model_management, model_patcher

    model, render, lora = case
    expected, fast = render(lora(model)), lora(loader(model, "use PyTorch"))
    if share < 1:
        hold_to(model, share, monkeypatch)
    owner, name = {
        "transfer": (model_management, "cast_to_gathered"),
        "merge": (model_patcher.LowVramPatch, "__call__"),
        "plan": (Dispatch, "part"),
    }[where]
    for error in (model_management.InterruptProcessingException, ValueError):
        real, calls = getattr(owner, name), []

        def failing(*args, real=real, calls=calls, error=error, **kwargs):
            calls.append(None)
            if len(calls) == 2:
                raise error
            return real(*args, **kwargs)

        model_management.unload_all_models()
        with monkeypatch.context() as patch, suppress(error):
            patch.setattr(owner, name, failing)
            assert relative_error(render(fast), expected) < LATENT_TOLERANCE
        assert len(calls) >= 2 and not is_pinned(model)
        assert not [layer for layer in model.model.modules() if hasattr(layer, "_prefetch")]
        assert relative_error(render(fast), expected) < LATENT_TOLERANCE
        assert error is ValueError or not report(fast).pytorch


def test_the_host_alone_gives_the_same_after_us(unet):
    import comfy.model_management

    sample(unet)
    expected, fast = sample(unet), loader(unet)
    sample(fast)
    assert_ran_on_plans(report(fast))
    assert relative_error(sample(unet), expected) < LATENT_TOLERANCE
    comfy.model_management.unload_all_models()
    sample(unet)
    assert torch.equal(sample(unet), expected)


def whole_loads(patcher, monkeypatch):
    lists, real = [], type(patcher)._load_list
    monkeypatch.setattr(type(patcher), "_load_list", lambda *a, **k: lists.append(None) or real(*a, **k))
    return lists


def test_a_second_image_of_the_same_workflow_is_not_loaded_again(case, monkeypatch):
    model, render, lora = case
    fast, expected = lora(loader(model)), render(lora(model))
    lists = whole_loads(model, monkeypatch)
    for _ in range(3):
        assert relative_error(render(fast), expected) < LATENT_TOLERANCE
        assert_ran_on_plans(report(fast))
    assert len(lists) == 1
    assert relative_error(render(lora(model, -1.0)), expected) > 0.002
    assert relative_error(render(fast), expected) < LATENT_TOLERANCE
    assert len(lists) == 3


def test_a_networks_buffers_stay_on_the_card_until_it_is_unloaded(dynamic_vram, files):
    import comfy.model_management

    FLUX.build(model := files(FLUX.name))
    network, original = model.model.diffusion_model, torch.ones(4, dtype=torch.float64)
    network.register_buffer("table", original)
    network.table_comfy_model_dtype = torch.float32
    FLUX.sample(fast := loader(model))
    loaded = network.table
    FLUX.sample(fast)
    assert_ran_on_plans(report(fast))
    assert network.table is loaded is not original
    comfy.model_management.unload_all_models()
    assert network.table is original and model.model.model_sampling.sigmas.is_cpu


def test_what_changes_between_two_images_of_a_loader_is_loaded(case):
    model, render, _ = case
    path = next(k for k, x in model.model.named_modules() if "blocks." in k and hasattr(x, "in_features"))
    fast, plain = loader(model), model.clone()
    without = [render(fast) for _ in range(2)][-1]
    fast, plain = fast.clone(), plain.clone()
    for each in (fast, plain):
        each.add_weight_wrapper(f"{path}.weight", lambda weight: -4 * weight)
    assert_honoured(fast, render(fast), render(plain), without)


def test_a_change_in_place_before_the_loader(dynamic_vram, files):
    FLUX.build(model := files(FLUX.name))
    without = FLUX.sample(model)
    model.model.diffusion_model.pe_embedder.theta = 2
    fast = loader(model)
    assert_honoured(fast, FLUX.sample(fast), FLUX.sample(model), without)


@pytest.mark.parametrize("path", ["out.2", "input_blocks.1.0.in_layers.0", "input_blocks.1.0.in_layers.2"])
def test_a_weight_that_a_node_replaces(unet, checkpoint_file, path):
    without, other = sample(unet), load_checkpoint(checkpoint_file)
    layer = other.model.diffusion_model.get_submodule(path)
    layer.weight = torch.nn.Parameter(-layer.weight, requires_grad=False)
    fast = loader(other)
    assert_honoured(fast, sample(fast), sample(other), without)


def test_a_scaled_fp8_file(dynamic_vram, files):
    model = files("fp8")
    assert FLUX.build(model).startswith("fluxfp8-")
    assert_same(FLUX.sample, loader(model), model)
    fast = with_block_lora(loader(model))
    error = relative_error(FLUX.sample(fast), FLUX.sample(with_block_lora(model)))
    assert_ran_on_plans(report(fast))
    assert not report(fast).streamed
    assert error < PRECISIONS["fp8"].block_limit and error < relative_error(FLUX.sample(fast), FLUX.sample(model)) / 3


def test_a_controlnet(unet):
    import comfy.controlnet

    weights = comfyui_unets.controlnet_weights(comfyui_unets.CONFIGS["small"], CPU, 4)
    control = comfy.controlnet.load_controlnet_state_dict(weights)
    control.set_cond_hint(seeded_tensor((1, 3, 64, 64), torch.float32, CPU))
    prompts, fast = (prompt(1, control=control), prompt(2, control=control)), loader(unet)
    assert_honoured(fast, sample(fast, *prompts), sample(unet, *prompts), sample(unet))
    assert_ran_on_plans(*report(fast).controlnets)
    assert control.control_model_wrapped.is_dynamic() and not is_pinned(control.control_model_wrapped)


def test_a_vae(dynamic_vram):
    vae, latent = seeded_vae(), seeded_tensor((2, 4, 3, 7), torch.float32, CPU)
    fast = node("TensorRTVAELoader").load(vae, wait=True)[0]
    assert relative_error(fast.decode(latent), vae.decode(latent)) < (0.05 if ON_GPU else 1e-4)
    assert_ran_on_plans(fast.trt_builder_halves["decoder"].accelerator.report)
    assert fast.patcher.is_dynamic() and fast.patcher.model is vae.patcher.model and not is_pinned(vae.patcher)


@pytest.mark.parametrize("kind", ["sd", "flux2"])
def test_a_vae_is_loaded_again_only_after_a_change(dynamic_vram, kind, monkeypatch):
    import comfy.model_management

    def check():
        assert relative_error(fast.decode(latent), pixels) < tolerance
        assert relative_error(fast.encode(pixels), again) < tolerance

    vae, tolerance = seeded_vae(kind), 0.05 if ON_GPU else 1e-4
    pixels = vae.decode(latent := seeded_tensor((1, vae.latent_channels, 3, 4), torch.float32, CPU))
    again, fast = vae.encode(pixels), node("TensorRTVAELoader").load(vae, "use PyTorch")[0]
    lists = whole_loads(vae.patcher, monkeypatch)
    check()
    check()
    assert len(lists) == 1
    vae.first_stage_model.encoder.conv_in.a_setting = 1
    check()
    assert len(lists) == 2
    comfy.model_management.unload_all_models()
    before = len(lists)
    check()
    assert len(lists) == before + 1


def test_a_lora_as_a_hook_runs_on_the_copy_that_the_host_makes_for_it(dynamic_vram, checkpoint_file, tmp_path):
    import comfy.hooks

    # That copy keeps the file's dtype, so stock fails on any other.
    save_file({name: x.to(DTYPE) for name, x in load_file(checkpoint_file).items()}, tmp_path / "a.safetensors")
    build(unet := load_checkpoint(tmp_path / "a.safetensors"))
    hooks = comfy.hooks.create_hook_lora(lora_file(unet), 1.0, 0.0)
    prompts, fast = (prompt(1, hooks=hooks), prompt(2, hooks=hooks)), loader(unet)
    assert_honoured(fast, sample(fast, *prompts), sample(unet, *prompts), sample(unet))


def test_a_dropped_model_is_freed(dynamic_vram, checkpoint_file):
    import comfy.model_management

    build(model := load_checkpoint(checkpoint_file))
    sample(fast := loader(model))
    assert_ran_on_plans(report(fast))
    alive = weakref.ref(model.model)
    del model, fast
    gc.collect()
    comfy.model_management.cleanup_models_gc()
    gc.collect()
    assert alive() is None


@pytest.mark.each_comfyui
@pytest.mark.skipif(ON_GPU, reason="A real page is larger than these blocks.")
@pytest.mark.parametrize("share", [0.3, 0.5, 0.7])
def test_what_a_card_does_not_hold_is_taken_evenly_from_all_blocks(dynamic_vram, tmp_path, share):
    deep = replace(WAN, config=WAN.config | {"dim": 256, "num_heads": 2, "num_layers": 8, "ffn_dim": 512})
    save_file(deep.load(torch.float32).model.diffusion_model.state_dict(), file := tmp_path / "deep.safetensors")
    deep.build(model := load_diffusion_model(file))
    deep.sample(fast := loader(model))
    blocks = [[x._v for x in block.modules() if hasattr(x, "_v")] for block in model.model.diffusion_model.blocks]
    first, total = min(x[1] for own in blocks for x in own), sum(x[2] for own in blocks for x in own)
    dynamic_vram.capacity = end = int(first + share * total)
    lacking = [sum(x[2] for x in own if x[1] >= end) / sum(x[2] for x in own) for own in blocks]
    assert min(lacking) > 0 and max(lacking) - min(lacking) < 0.35
    pages_of(model).free_memory(1 << 40)
    assert_same(deep.sample, fast, model)
    assert report(fast).streamed
