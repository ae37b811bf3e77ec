"""Transformers from INT8 files. The truth is the same model with the file's weights widened by the host."""

from dataclasses import replace

import pytest
import torch
from machine import LATENT_TOLERANCE, ON_GPU, assert_ran_on_plans
from safetensors.torch import load_file, save_file
from small_models import LOADABLE_FLUX, LOADABLE_WAN, with_block_lora
from test_dynamic_vram import hold_to
from test_passing_through import assert_passes_through
from workflow import loader, report

from trt_builder.compiler.process.request import starts_on_inductor
from trt_builder.hosts.comfyui.headless import load_diffusion_model
from trt_builder.hosts.comfyui.weights.quantizing import format_entry, in_int8, linear_layers
from trt_builder.models.accuracy import relative_error
from trt_builder.service.jobs import JOBS
from trt_builder.weights.formats import is_packed

FLUX, WAN = LOADABLE_FLUX, LOADABLE_WAN
ON_HOPPER = ON_GPU and torch.cuda.get_device_capability() == (9, 0)


def mixed(path, weight):
    """ConvRot, one scale for the layer, one for each row, FP8 and 16 bits, all in one block."""
    if path.endswith("attn.proj"):
        return {}
    if not path.endswith(("qkv", "mlp.0", "linear2")):
        return in_int8(path, weight)
    dtype, top = (torch.float8_e4m3fn, 448) if path.endswith("mlp.0") else (torch.int8, 127)
    scale = (weight.abs().amax(1, keepdim=True) if path.endswith("qkv") else weight.abs().max()).float() / top
    form = format_entry(
        format="int8_tensorwise" if top == 127 else "float8_e4m3fn", full_precision_matrix_mult=top != 127
    )
    stored = (weight / scale).round().clamp(-top, top).to(dtype)
    return {f"{path}.weight": stored, f"{path}.weight_scale": scale, f"{path}.comfy_quant": form}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    for small, change in ((FLUX, mixed), (WAN, in_int8)):
        with torch.inference_mode():
            network = small.load(torch.bfloat16).model.diffusion_model.cpu()
            tensors = network.state_dict()
            for path in linear_layers(network):
                tensors |= change(path, tensors[f"{path}.weight"])
            save_file(tensors, folder / f"{small.name}.safetensors")
    return lambda name: folder / f"{name}.safetensors"


class Widening(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and is_packed(args[1]):
            args = args[0], args[1].dequantize(), *args[2:]
        return function(*args, **kwargs or {})


def widened(render, model):
    """What the host gives if it rounds no input."""
    with pytest.MonkeyPatch.context() as patch, Widening():
        patch.setattr("comfy.model_management.in_training", True)  # Else it fuses activations into INT8 products.
        return render(model)


def assert_as_near_as_the_host(render, fast, model):
    truth, hosts, ours = widened(render, model), render(model), render(fast)
    assert_ran_on_plans(report(fast))
    assert not report(fast).notes
    in_float32 = model.model.get_dtype_inference() == torch.float32
    assert relative_error(ours, truth) < (LATENT_TOLERANCE if in_float32 else 1.25 * relative_error(hosts, truth))
    return ours


def test_a_mixed_file_is_bound_as_it_is_stored_also_with_a_lora(either_vram, files, bound):
    model = load_diffusion_model(files(FLUX.name))
    assert FLUX.build(model).startswith("fluxfp8int8-")
    fast = loader(model)
    without = assert_as_near_as_the_host(FLUX.sample, fast, model)
    assert {torch.int8, torch.float8_e4m3fn} <= set(bound.values())
    expected, actual = FLUX.sample(with_block_lora(model)), FLUX.sample(with_block_lora(fast))
    assert_ran_on_plans(report(fast))
    assert relative_error(actual, expected) < min(0.03, relative_error(without, expected) / 4)


def test_a_file_larger_than_the_card(dynamic_vram, files, monkeypatch):
    FLUX.build(model := load_diffusion_model(files(FLUX.name)))
    fast = loader(model)
    expected = FLUX.sample(fast)
    hold_to(model, 0.5, monkeypatch)
    assert relative_error(FLUX.sample(fast), expected) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))
    assert report(fast).streamed


def test_products_stay_in_int8_from_the_first_build(classic_vram, files, own_store):
    model = load_diffusion_model(files(WAN.name), dtype=torch.bfloat16)
    model.set_model_compute_dtype(torch.bfloat16)
    model.force_cast_weights = False
    name, fast = WAN.build(model, backend="torch"), loader(model)
    engine = own_store.open(name)
    assert {choice.tactic for choice in engine.choices if choice.plan} == {"inductor_int8" if ON_HOPPER else "inductor"}
    assert not any(choice.rejected for choice in engine.choices)
    assert starts_on_inductor(replace(engine.spec, environment=replace(engine.spec.environment, backend="tensorrt")))
    assert_as_near_as_the_host(WAN.sample, fast, model)
    assert_as_near_as_the_host(lambda each: WAN.sample(each, width=88, tokens=5), fast, model)
    if ON_GPU:
        (build,) = JOBS.of(own_store)
        parts = [each for each in JOBS.tune(build.request, build.host).wait().choices if each.part != "attention"]
        assert all({"inductor", "inductor_int8", "pytorch"} <= each.timings.keys() for each in parts if not each.exact)


@pytest.mark.parametrize(
    ("name", "damaged", "said"),
    [
        ("weight_scale", torch.ones(3, 1), "the file is damaged: a layer of 128 rows has 3 scales"),
        ("comfy_quant", format_entry(format="int8_tensorwise", convrot=True, convrot_groupsize=32), "in groups of 32"),
    ],
)
def test_a_damaged_layer_is_named_and_left_to_the_host(files, tmp_path, name, damaged, said):
    tensors = load_file(files(WAN.name)) | {f"blocks.1.self_attn.q.{name}": damaged}
    save_file(tensors, tmp_path / "damaged.safetensors")
    assert_passes_through(load_diffusion_model(tmp_path / "damaged.safetensors"), said)


def test_a_scale_that_is_not_finite_gives_what_the_host_gives(files, tmp_path):
    tensors = load_file(files(FLUX.name))
    tensors["single_blocks.1.linear1.weight_scale"][5] = torch.nan
    save_file(tensors, tmp_path / "damaged.safetensors")
    FLUX.build(model := load_diffusion_model(tmp_path / "damaged.safetensors"))
    actual = FLUX.sample(loader(model, "use PyTorch"))
    torch.testing.assert_close(actual, FLUX.sample(model), equal_nan=True, rtol=0.1, atol=0.1)
