"""Precision `int8` on transformers in 16 bits."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from machine import LATENT_TOLERANCE, assert_ran_on_plans, rewrite
from safetensors.torch import save_file
from small_models import LOADABLE_FLUX, with_block_lora
from test_passing_through import assert_passes_through
from workflow import loader, report

from trt_builder.core.reasons import Code
from trt_builder.hosts.comfyui import running
from trt_builder.hosts.comfyui.headless import load_diffusion_model
from trt_builder.hosts.comfyui.weights.quantizing import quantize_file
from trt_builder.models.accuracy import relative_error

pytest.importorskip("triton", reason="TRITON IS ABSENT.")
FLUX = LOADABLE_FLUX


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("precision") / "flux.safetensors"
    with torch.inference_mode():
        save_file(FLUX.load(torch.bfloat16).model.diffusion_model.state_dict(), path)
    quantize_file(path, path.with_name("int8.safetensors"))
    return path


def in_int8(model):
    FLUX.build(model, precision="int8")
    return loader(model, precision="int8")


def assert_as_from_the_file(fast, narrow):
    actual = FLUX.sample(fast)
    assert_ran_on_plans(report(fast))
    assert relative_error(actual, FLUX.sample(narrow)) < 0.02
    return actual


def test_it_gives_what_the_int8_file_gives_and_the_original_leaves_the_card(either_vram, file):
    model, narrow = load_diffusion_model(file), load_diffusion_model(file.with_name("int8.safetensors"))
    before = FLUX.sample(model)
    FLUX.sample(with_block_lora(model))
    fast = in_int8(model)
    ours, theirs = (each.model.diffusion_model.single_blocks[0].linear1.weight for each in (fast, narrow))
    assert torch.equal(ours._qdata.cpu(), theirs._qdata.cpu())
    assert 0.001 < relative_error(assert_as_from_the_file(fast, narrow), before) < 0.05
    assert Code.LOSSY in report(fast).codes
    assert not model.loaded_size() and fast.model_size() < 0.7 * model.model_size()
    assert relative_error(FLUX.sample(model), before) < LATENT_TOLERANCE


def test_this_precision_asks_for_8_bit_attention_once_the_tuner_has_timed_that(classic_vram, file):
    model, store = load_diffusion_model(file), running.store()
    engine = store.open(FLUX.build(model, precision="int8"))
    exact, timings = FLUX.sample(fast := in_int8(model)), {"triton_int8_attention": 1.0, "pytorch": 2.0}
    assert "triton_int8_attention" not in report(fast).ms and not engine.copy_bytes
    rewrite(store, engine, choices=tuple(replace(x, timings=timings) if x.heads else x for x in engine.choices))
    try:
        assert 0 < relative_error(FLUX.sample(fast), exact) < 0.03 and "triton_int8_attention" in report(fast).ms
    finally:
        rewrite(store, engine)


def test_loras_before_and_after_the_loader_share_one_copy(either_vram, file):
    model, narrow = load_diffusion_model(file), load_diffusion_model(file.with_name("int8.safetensors"))
    first, second = in_int8(with_block_lora(model)), with_block_lora(in_int8(model))
    assert first.model is second.model
    for fast in (first, second):
        assert relative_error(assert_as_from_the_file(fast, with_block_lora(narrow)), FLUX.sample(narrow)) > 0.05


def test_weights_that_were_changed_in_place_are_rounded_again(classic_vram, file):
    before = FLUX.sample(in_int8(model := load_diffusion_model(file)))
    model.model.diffusion_model.single_blocks[0].linear2.weight.mul_(3)
    assert relative_error(assert_as_from_the_file(in_int8(model), model), before) > 0.05


def test_the_copy_goes_when_the_precision_is_set_back(classic_vram, file):
    model = load_diffusion_model(file)
    rounded = weakref.ref(in_int8(model).model)
    loader(model)
    gc.collect()
    assert rounded() is None


def test_the_copy_can_be_loaded_again_as_comfyui_does_for_hooks(dynamic_vram, file):
    fast = in_int8(load_diffusion_model(file))
    expected, again = FLUX.sample(fast), fast.clone(disable_dynamic=True)
    assert relative_error(FLUX.sample(again), expected) < 0.02
    assert_ran_on_plans(report(again))


def test_what_int8_does_not_suit_passes_through(file):
    assert_passes_through(load_diffusion_model(file, dtype=torch.float8_e4m3fn), "quantised already", precision="int8")
    patched = load_diffusion_model(file)
    patched.add_object_patch("diffusion_model.img_in.forward", patched.model.diffusion_model.img_in.forward)
    assert_passes_through(patched, "put the loader before that node", precision="int8")
