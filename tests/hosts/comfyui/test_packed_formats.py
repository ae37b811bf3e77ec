"""Transformers from files in 4 bits, MXFP8 and GGUF."""

import itertools
from dataclasses import replace

import pytest
import torch
from machine import LATENT_TOLERANCE, ON_GPU, assert_ran_on_plans
from safetensors.torch import load_file, save_file
from small_models import LOADABLE_FLUX, noise, with_block_lora
from test_dynamic_vram import hold_to
from test_int8 import assert_as_near_as_the_host
from workflow import loader, report

from trt_builder.bench.fixtures import quantised_files
from trt_builder.hosts.comfyui.headless import load_diffusion_model
from trt_builder.hosts.comfyui.weights.quantizing import format_entry, linear_layers
from trt_builder.models.accuracy import relative_error
from trt_builder.weights.formats import GGUF
from trt_builder.weights.formats.gguf import TYPES

# The K types and the rotations take 256 values at a time.
FLUX = replace(LOADABLE_FLUX, config=LOADABLE_FLUX.config | {"hidden_size": 256, "num_heads": 2})
KITCHEN = {"qkv": "nvfp4", "linear1": "nvfp4", "proj": "mxfp8", "0": "convrot_w4a4", "2": "asym_w4a8_int8"}
K_TYPES = {"qkv": "Q4_K", "proj": "Q5_K", "0": "Q6_K", "linear1": "Q4_K"}


@pytest.fixture(scope="module")
def network():
    with torch.inference_mode():
        return FLUX.load(torch.bfloat16).model.diffusion_model.cpu()


@pytest.fixture(scope="module")
def kitchen_file(network, tmp_path_factory):
    from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

    with torch.inference_mode():
        tensors = network.state_dict()
        for path, layer in linear_layers(network).items():
            if form := KITCHEN.get(path.rpartition(".")[2]):
                packed = QuantizedTensor.from_float(layer.weight, QUANT_ALGOS[form]["comfy_tensor_layout"])
                tensors |= packed.state_dict(f"{path}.weight") | {f"{path}.comfy_quant": format_entry(format=form)}
            if path.endswith("linear1"):
                smoothing = 1 + 0.3 * noise(layer.in_features).bfloat16()
                tensors |= {f"{path}.pre_quant_scale": smoothing, f"{path}.input_scale": torch.tensor(0.01)}
        file = tmp_path_factory.mktemp("kitchen") / "mixed.safetensors"
        exponents = {name: x.view(torch.uint8) for name, x in tensors.items() if x.dtype == torch.float8_e8m0fnu}
        save_file({name: tensor.contiguous() for name, tensor in (tensors | exponents).items()}, file)
    return file


@pytest.fixture(scope="module")
def gguf_file(network, tmp_path_factory):
    if not quantised_files.find_gguf_pack():
        pytest.skip("COMFYUI-GGUF IS ABSENT, so it was not tested. Check it out beside ComfyUI.")

    def write(**types):
        file, types = tmp_path_factory.mktemp("gguf") / "flux.gguf", K_TYPES | types
        quantised_files.write_gguf(file, network.state_dict(), lambda name: types.get(name.split(".")[-2], "Q8_0"))
        return file

    return write


def assert_follows_a_lora(fast, model, without):
    expected, actual = FLUX.sample(with_block_lora(model)), FLUX.sample(with_block_lora(fast))
    assert_ran_on_plans(report(fast))
    assert relative_error(actual, expected) < relative_error(without, expected) / 3


def test_comfy_kitchens_formats_in_one_file_also_with_a_lora(either_vram, kitchen_file, bound):
    model = load_diffusion_model(kitchen_file)
    assert FLUX.build(model).startswith("fluxmxfp8nvfp4w4a4w4a8-")
    without = assert_as_near_as_the_host(FLUX.sample, fast := loader(model), model)
    packed = {name.split(".")[-2] for name, dtype in bound.items() if dtype == torch.uint8}
    assert packed == KITCHEN.keys()
    assert_as_near_as_the_host(lambda each: FLUX.sample(each, width=112, tokens=5), fast, model)
    assert_follows_a_lora(fast, model, without)


def test_such_a_file_larger_than_the_card(dynamic_vram, kitchen_file, monkeypatch):
    FLUX.build(model := load_diffusion_model(kitchen_file))
    expected = FLUX.sample(fast := loader(model))
    hold_to(model, 0.5, monkeypatch)
    assert relative_error(FLUX.sample(fast), expected) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))
    assert report(fast).streamed


def test_a_damaged_scale_gives_what_the_host_gives(kitchen_file, tmp_path):
    tensors = load_file(kitchen_file) | {"single_blocks.1.linear1.weight_scale_2": torch.tensor(torch.nan)}
    save_file(tensors, tmp_path / "damaged.safetensors")
    FLUX.build(model := load_diffusion_model(tmp_path / "damaged.safetensors"))
    actual = FLUX.sample(loader(model, "use PyTorch"))
    torch.testing.assert_close(actual, FLUX.sample(model), equal_nan=True, rtol=0.1, atol=0.1)


def assert_near(fast, model, **request):
    actual = FLUX.sample(fast, **request)
    assert_ran_on_plans(report(fast))
    assert relative_error(actual, FLUX.sample(model, **request)) < (0.02 if ON_GPU else 0.002)
    return actual


def test_a_gguf_file_is_unpacked_inside_the_plans(classic_vram, gguf_file, bound):
    model = quantised_files.load_gguf(gguf_file())
    assert FLUX.build(model).startswith("fluxgguf-")
    assert_near(fast := loader(model), model)
    assert not report(fast).notes
    assert {name.split(".")[-2] for name, dtype in bound.items() if dtype == torch.uint8} > K_TYPES.keys()
    assert_near(fast, model, width=112, tokens=5)


@pytest.mark.thorough
def test_a_lora_on_a_gguf_file_is_merged_by_its_pack_between_the_plans(classic_vram, gguf_file):
    FLUX.build(model := quantised_files.load_gguf(gguf_file()))
    without = assert_near(fast := loader(model), model)
    assert_follows_a_lora(fast, model, without)
    assert torch.equal(assert_near(fast, model), without)


def test_a_gguf_file_larger_than_the_card(classic_vram, gguf_file, monkeypatch):
    FLUX.build(model := quantised_files.load_gguf(gguf_file()))
    model.detach()
    load = type(model).partially_load
    monkeypatch.setattr(
        type(model), "partially_load", lambda self, to, extra=0, **rest: load(self, to, self.model_size() // 8, **rest)
    )
    assert_near(loader(model), model)
    assert model.model.model_lowvram


@pytest.mark.thorough
def test_a_layer_of_an_unknown_gguf_type_is_a_call_out(classic_vram, gguf_file, bound):
    FLUX.build(model := quantised_files.load_gguf(gguf_file(linear2="IQ4_NL")))
    assert_near(loader(model), model)
    assert "linear1.weight" in bound and "linear2.weight" not in bound


def test_each_gguf_type_gives_the_values_that_the_gguf_package_does(gguf_file):
    import gguf

    gguf_file()
    for kind, width in itertools.product(TYPES, (256, 3072)):
        blocks = GGUF.seeded_blocks(kind, (4, width), torch.Generator().manual_seed(0)).view(4, -1)
        expected = torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[kind]))
        settings = {"recipe": f'["{kind}", [4, {width}]]'}
        actual = GGUF.linear(torch.eye(width), {"weight": blocks.flatten()}, None, False, settings).T
        assert relative_error(actual, expected) < 0.002 and 0.4 < expected.norm() / 2 < 1.6
