"""Small cards: partial loading, ComfyUI's accounts, unloading, and running out."""

import gc

import pytest
import torch
from machine import LATENT_TOLERANCE, ON_GPU, VISIBLE, assert_ran_on_plans
from workflow import load_checkpoint, loader, report, sample, settled, with_lora, write_small

from trt_builder.core.reasons import Code
from trt_builder.hosts.comfyui.panel.node_texts import text_of
from trt_builder.hosts.comfyui.weights import memory
from trt_builder.models.accuracy import relative_error
from trt_builder.runtime.dispatch import Dispatch
from trt_builder.runtime.engine import Engine
from trt_builder.weights.layout import Layout


@pytest.mark.parametrize("share", [0.97, 0.7])
def test_partial_loading_with_a_lora(classic_vram, model, monkeypatch, share):
    from comfy.model_management import LoadedModel, unload_all_models

    expected, load = sample(with_lora(model)), LoadedModel.model_load
    unload_all_models()
    fast = with_lora(loader(model))
    monkeypatch.setattr(LoadedModel, "model_load", lambda it, room, **rest: load(it, share * it.model_memory(), **rest))
    assert relative_error(sample(fast), expected) < LATENT_TOLERANCE
    assert fast.model.model_lowvram and not report(fast).replays
    assert_ran_on_plans(report(fast))
    assert report(fast).plan_runs >= 3 * 6, "the residual blocks, whose norms are the first to be offloaded"
    monkeypatch.undo()
    assert relative_error(sample(fast), expected) < LATENT_TOLERANCE and report(fast).replays == 3


def test_a_layer_that_the_host_starts_to_patch_in_mid_image_stays_on_its_plan(model):
    fast = loader(model)
    sample(fast, steps=4)
    all_runs = report(fast).plan_runs
    layers = [patcher.model.diffusion_model.input_blocks[1][0].out_layers[3] for patcher in (fast, model)]

    def offload(step):
        layers[0].weight_function = [lambda weight: -9 * weight]

    actual = sample(fast, steps=4, on_step=offload)
    assert_ran_on_plans(report(fast))
    assert report(fast).plan_runs == all_runs and report(fast).replays == 1
    layers.pop(0).weight_function = []
    assert relative_error(actual, sample(model, steps=4)) > VISIBLE / 2
    assert relative_error(actual, sample(model, steps=4, on_step=offload)) < LATENT_TOLERANCE


def test_comfyui_leaves_room_for_the_engine_until_it_sees_it_in_use(model, monkeypatch):
    import comfy.model_management as management

    asked, load = [], management.load_models_gpu
    monkeypatch.setattr(
        management, "load_models_gpu", lambda *a, **k: asked.append(k["memory_required"]) or load(*a, **k)
    )
    fast = loader(model)
    for patcher in (model, fast, fast):
        sample(patcher, steps=1)
    assert asked[1] == pytest.approx(asked[0] + memory.ENGINE_BYTES) and asked[2] == asked[0]
    assert "memory_required" not in vars(fast.model)


def test_unloading_frees_our_memory_and_the_next_image_is_right(model):
    import comfy.model_management

    fast = loader(model)
    first = settled(fast)
    comfy.model_management.unload_all_models()
    assert all(weight.is_contiguous() for weight in fast.model.parameters())
    assert not fast.get_attachment("trt_builder").holds_memory
    assert torch.equal(settled(fast), first)
    assert_ran_on_plans(report(fast))


def test_nothing_grows_over_50_switches_of_checkpoint_and_size(model, tmp_path):
    import comfy.model_management

    def held():
        comfy.model_management.unload_all_models()
        gc.collect()
        ours = sum(issubclass(type(thing), (Engine, Dispatch)) for thing in gc.get_objects())
        return ours, torch.cuda.memory_allocated() if ON_GPU else 0

    models = [loader(model), loader(load_checkpoint(write_small(tmp_path / "other.safetensors", seed=3)))]
    for switch in range(56):
        if switch == 6:
            before = held()
        fast = models[switch % 2]
        if switch % 5 == 0:
            comfy.model_management.unload_all_models()
        sample(fast, width=48 + 8 * (switch % 3), height=48, cfg=1.0, steps=1)
        assert_ran_on_plans(report(fast))
    after = held()
    assert after[0] <= before[0] and after[1] <= before[1]


@pytest.mark.parametrize("patched", [False, True])
def test_running_out_of_memory_frees_the_graphs_and_finishes_the_image_in_pytorch(model, monkeypatch, patched):
    model = model.clone()
    if patched:
        model.set_model_output_block_patch(lambda h, skip, options: (h, -skip))
    fast, part = loader(model), Dispatch.part
    sample(fast, width=56)

    def greedy(dispatch, which, *arguments):
        if which.name == "upsample":
            if ON_GPU:
                torch.empty(1 << 40, device="cuda")
            raise torch.OutOfMemoryError
        return part(dispatch, which, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Dispatch, "part", greedy)
        assert relative_error(sample(fast), sample(model.clone())) < LATENT_TOLERANCE
    assert Code.OUT_OF_MEMORY in report(fast).codes and not fast.get_attachment("trt_builder").holds_memory
    sample(fast)
    assert_ran_on_plans(report(fast))


@pytest.mark.parametrize(
    ("error", "said"), [(torch.OutOfMemoryError(), "ran out of memory"), (RuntimeError("no such layout"), "no such")]
)
def test_weights_that_cannot_be_laid_out_cost_the_engine_and_not_the_image(
    classic_vram, model, monkeypatch, error, said
):
    def fail(layout, layers):
        raise error

    fast = loader(model, "use PyTorch")
    with monkeypatch.context() as patch:
        patch.setattr(Layout, "arrange", fail)
        assert relative_error(sample(fast), sample(model)) < LATENT_TOLERANCE
    assert not report(fast).engines and said in text_of("7")
    sample(fast)
    assert_ran_on_plans(report(fast))
