"""LoRAs that we merge in the host's place, as weights arrive on the card."""

import pytest
import torch
from machine import DEVICE, LATENT_TOLERANCE, ON_GPU, assert_ran_on_plans
from safetensors.torch import load_file, save_file
from small_models import block_lora, noise, with_block_lora
from test_dynamic_vram import hold_to
from test_int8 import FLUX, WAN, files, widened  # noqa: F401
from workflow import loader, report

from trt_builder.core.records import dtype_name
from trt_builder.hosts.comfyui import running
from trt_builder.hosts.comfyui.headless import load_diffusion_model
from trt_builder.hosts.comfyui.weights.loras import Merger, plain_loras
from trt_builder.hosts.comfyui.weights.memory import lender_for
from trt_builder.models.accuracy import relative_error
from trt_builder.weights import merging

pytest.importorskip("triton", reason="TRITON IS ABSENT, so merging was not tested.")


@pytest.fixture
def merges(monkeypatch):
    """The dtype of each weight that we merge into. Without a GPU, Triton's interpreter runs the kernel."""
    real, found = merging.merge, []
    monkeypatch.setattr(merging, "triton_multiplies_int8", lambda device: True)
    monkeypatch.setattr(merging, "merge", lambda own, *rest: found.append(own["weight"].dtype) or real(own, *rest))
    return found


@pytest.fixture
def load(files):  # noqa: F811
    def built(small):
        small.build(model := load_diffusion_model(files(small.name)))
        return model

    return built


@pytest.fixture
def exactly(files):  # noqa: F811
    """From a model with LoRAs to its result if the host rounds nothing again, nor any input."""

    from comfy.model_patcher import ModelPatcher

    def result(small, change):
        def unrounded(layer, wide, **kwargs):
            layer.weight, layer.layout_type = torch.nn.Parameter(wide.to(layer.weight.dtype), False), None

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("comfy.model_patcher.CoreModelPatcher", ModelPatcher)
            patch.setattr("comfy.memory_management.aimdo_enabled", False)
            model = load_diffusion_model(files(small.name))
            layer = next(x for x in model.model.modules() if getattr(x, "layout_type", None))
            patch.setattr(type(layer), "set_weight", unrounded)
            return widened(small.sample, change(model))

    return result


def two_loras(model):
    return with_block_lora(with_block_lora(model, 0.7), -0.2)


def assert_as_near_as_the_host(actual, hosts, truth):
    assert relative_error(actual, truth) < 1.25 * relative_error(hosts, truth) < 0.05


def unload():
    import comfy.model_management

    comfy.model_management.unload_all_models()


@pytest.mark.each_comfyui
@pytest.mark.parametrize("change", [with_block_lora, two_loras])
def test_each_format_gets_its_loras_from_us_and_the_same_after_a_reload(dynamic_vram, load, exactly, merges, change):
    model, truth = load(FLUX), exactly(FLUX, change)
    hosts, fast = FLUX.sample(change(model)), loader(change(model))
    actual = FLUX.sample(fast)
    assert_ran_on_plans(report(fast))
    assert {torch.int8, torch.float8_e4m3fn, model.model.get_dtype_inference()} >= set(merges) > {torch.int8}
    assert all(fast.get_attachment("trt_builder").network.lender.merger._verdicts.values())
    assert_as_near_as_the_host(actual, hosts, truth)
    unload()
    assert relative_error(FLUX.sample(fast), actual) < 1e-6


def test_a_layer_that_travels_gets_the_weight_that_it_would_have_on_the_card(dynamic_vram, load, merges, monkeypatch):
    fast = loader(with_block_lora(model := load(WAN)))
    expected, resident = WAN.sample(fast), len(merges)
    unload()
    hold_to(model, 0.5, monkeypatch)
    assert relative_error(WAN.sample(fast), expected) < LATENT_TOLERANCE / 10
    assert_ran_on_plans(report(fast))
    assert report(fast).streamed and not report(fast).notes and len(merges) > 2 * resident


@pytest.mark.parametrize("has_a_kernel", [True, False])
def test_an_int8_file_that_does_not_fit_runs_on_plans_without_dynamic_vram(
    classic_vram, load, exactly, merges, monkeypatch, has_a_kernel
):
    monkeypatch.setattr(merging, "triton_multiplies_int8", lambda device: has_a_kernel)
    model, truth = load(WAN), exactly(WAN, with_block_lora)
    hosts, partly = WAN.sample(with_block_lora(model)), type(model).partially_load
    model.detach()
    monkeypatch.setattr(
        type(model), "partially_load", lambda self, to, _=0, **rest: partly(self, to, self.model_size() // 8, **rest)
    )
    actual = WAN.sample(fast := loader(with_block_lora(model)))
    assert_ran_on_plans(report(fast))
    assert model.model.model_lowvram and not report(fast).notes and (torch.int8 in merges) == has_a_kernel
    assert_as_near_as_the_host(actual, hosts, truth)


def test_a_merge_that_differs_from_the_hosts_gives_way_to_it(dynamic_vram, load, exactly, merges, monkeypatch):
    real = merging.merge
    monkeypatch.setattr(merging, "merge", lambda own, loras, *rest: real(own, [loras[0]._replace(factor=0.8)], *rest))
    model, truth = load(FLUX), exactly(FLUX, with_block_lora)
    hosts, actual = FLUX.sample(with_block_lora(model)), FLUX.sample(fast := loader(with_block_lora(model)))
    assert_ran_on_plans(report(fast))
    verdicts = fast.get_attachment("trt_builder").network.lender.merger._verdicts
    assert len(merges) == len(verdicts) > 0 and not any(verdicts.values())
    assert_as_near_as_the_host(actual, hosts, truth)


def test_after_an_error_in_a_merge_no_layer_is_left_without_its_lora(dynamic_vram, load, merges, monkeypatch):
    def failing(merger, *given):
        if next(calls) in (3, 9):
            raise ValueError
        real(merger, *given)

    def weights():
        WAN.sample(fast)
        return [x._v_weight.dequantize() for x in fast.model.modules() if getattr(x, "weight_lowvram_function", None)]

    fast = loader(with_block_lora(load(WAN)), "use PyTorch")
    expected, real, calls = weights(), Merger.merge, iter(range(10_000))
    unload()
    monkeypatch.setattr(Merger, "merge", failing)
    assert max(map(relative_error, weights(), expected)) < 0.03 and next(calls) > 9


@pytest.mark.parametrize("is_plain", [True, False])
@pytest.mark.parametrize("path", ["double_blocks.0.img_attn.proj", "double_blocks.0.img_attn.qkv"])
def test_a_layer_that_the_host_has_fetched_ahead_gets_its_lora_once(
    dynamic_vram,
    files,  # noqa: F811
    tmp_path,
    monkeypatch,
    path,
    is_plain,
):
    from comfy import model_management, model_prefetch, ops

    dtype, tensors = torch.bfloat16 if ON_GPU else torch.float32, load_file(files(FLUX.name))
    save_file(
        {k: x.to(dtype) if x.dtype == torch.bfloat16 else x for k, x in tensors.items()}, tmp_path / "a.safetensors"
    )
    monkeypatch.setattr(Merger, "takes", Merger.takes if is_plain else lambda *_: False)
    model_management.load_models_gpu([model := with_block_lora(load_diffusion_model(tmp_path / "a.safetensors"))])
    lender = lender_for(model, running.host(), DEVICE, dtype_name(dtype))
    layer = model.get_model_object(f"diffusion_model.{path}")
    x = noise(8, layer.in_features).to(DEVICE, lender.dtype)
    expected = layer(x)
    hold_to(model, 0, monkeypatch)
    layer._v[0].prioritize()
    model_management.sync_stream(DEVICE, ops.cast_modules_with_vbar([layer], None, DEVICE, None, ON_GPU))
    for _ in range(2):
        with (lease := lender.lease([layer])).held():
            assert lease.streamed and not layer._prefetch["needs_cast"]
    assert relative_error(layer(x), expected) < 0.03
    model_prefetch.cleanup_prefetched_modules(None, [layer])
    assert layer._v_signature is None


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, [(0.5, 0)]),
        ({"alpha": torch.tensor(2.0)}, [(0.25, 0)]),
        ({"dora_scale": torch.ones(1, 1)}, None),
        ({"lora_mid.weight": torch.ones(4, 4, 1, 1)}, None),
        ({"lora_down.weight": torch.ones(4, 5)}, None),
    ],
)
def test_which_loras_are_plain(load, change, expected):
    import comfy.sd
    from comfy.model_patcher import LowVramPatch

    model, name = load(WAN), "diffusion_model.blocks.0.self_attn.q"
    tensors = block_lora(model) | {f"{name}.{key}": x for key, x in change.items()}
    patched = comfy.sd.load_lora_for_models(model, None, tensors, 0.5, 0)[0]
    function, shape = LowVramPatch(f"{name}.weight", patched.patches), model.get_model_object(name).weight.shape
    found = plain_loras([function], shape)
    assert (found and [(each.factor, each.first_row) for each in found]) == expected


def test_loras_are_left_to_a_pack_that_merges_them_its_own_way(load, monkeypatch):
    import comfy.lora
    from comfy.model_patcher import LowVramPatch

    model, name, real = with_block_lora(load(WAN)), "diffusion_model.blocks.0.self_attn.q", comfy.lora.calculate_weight
    given = [LowVramPatch(f"{name}.weight", model.patches)], model.get_model_object(name).weight.shape
    assert plain_loras(*given)
    monkeypatch.setattr(comfy.lora, "calculate_weight", lambda patches, weight, key, **rest: real(patches, weight, key))
    assert plain_loras(*given) is None
