"""Transformers that are quantised: by torchao, GGUF, layerwise casting, bitsandbytes, or our own precision `int8`."""

import peft
import pytest
import small_pipelines
import torch
from machine import DEVICE, DTYPE, LATENT_TOLERANCE, ON_GPU, assert_ran_on_plans
from small_transformers import FLUX, flux, model, render
from torchao import quantization as ao

import trt_builder
from trt_builder import accelerate, report
from trt_builder.core.errors import UnsupportedModel
from trt_builder.core.precisions import PRECISIONS
from trt_builder.core.reasons import Code
from trt_builder.hosts.diffusers.int8_copies import layers_to_round
from trt_builder.models.accuracy import LATENT_LIMIT, relative_error
from trt_builder.weights.formats import DIFFUSERS_GGUF, format_of, formats_in, settings_of
from trt_builder.weights.formats.gguf import TYPES
from trt_builder.weights.lease import stored
from trt_builder.weights.seeded import seed_weights, seeded_tensor

thorough = pytest.mark.thorough


def in_torchao(pipeline, config, **options):
    ao.quantize_(pipeline.transformer, getattr(ao, config)(set_inductor_config=False, **options))
    return pipeline


def cast(pipeline):
    pipeline.transformer.enable_layerwise_casting(torch.float8_e4m3fn, DTYPE)
    return pipeline


def assert_wholly_on_plans(ours, plain, store, form, tolerance=LATENT_TOLERANCE):
    actual = render(ours)
    assert_ran_on_plans(ran := report(ours))
    assert not (ran.left_out or ran.eager_work), str(ran)
    assert {each.precision for each in formats_in(store.open(*ran.engines).spec.architecture)} == {form}
    assert relative_error(actual, render(plain)) < tolerance
    return actual


@pytest.mark.parametrize(
    ("config", "form", "tolerance"),
    [
        ("Int8DynamicActivationInt8WeightConfig", "int8", LATENT_LIMIT),  # In float32, plans round no inputs.
        ("Float8WeightOnlyConfig", "fp8", LATENT_TOLERANCE),
        pytest.param("Int8WeightOnlyConfig", "int8", LATENT_TOLERANCE, marks=thorough),
    ],
)
def test_torchao(config, form, tolerance, shared_store):
    ours, plain = (in_torchao(flux(), config) for _ in range(2))
    assert_wholly_on_plans(accelerate(ours), plain, shared_store, form, tolerance)


@pytest.mark.parametrize("granularity", [ao.PerRow(), ao.PerTensor()], ids=lambda each: type(each).__name__)
def test_fp8_inputs_get_their_scales_at_each_call_as_in_torchao(granularity):
    from torchao.quantization.quantize_.workflows import Float8Tensor, QuantizeTensorToFloat8Kwargs

    layer = seed_weights(torch.nn.Linear(32, 48, False, dtype=torch.bfloat16), DEVICE)
    inputs = QuantizeTensorToFloat8Kwargs(granularity=granularity)
    weight = Float8Tensor.from_hp(layer.weight.detach(), granularity=granularity, act_quant_kwargs=inputs)
    layer.weight, x = torch.nn.Parameter(weight, False), 3000 * seeded_tensor((1, 16, 32), torch.bfloat16, DEVICE, 1)
    settings = settings_of(layer, own := stored(layer))
    actual = format_of(own["weight"].dtype, settings).linear(x, own, None, True, settings)
    theirs, wide = Float8Tensor.from_hp(x, granularity=granularity).dequantize(), weight.dequantize().float().T
    errors = [relative_error(each, x.float() @ wide) for each in (actual, theirs.float() @ wide)]
    assert errors[0] == pytest.approx(errors[1], rel=0.2)


@thorough
def test_torchaos_scales_for_groups_are_left_to_it():
    ours, plain = (in_torchao(flux(), "Int8WeightOnlyConfig", granularity=ao.PerGroup(16)) for _ in range(2))
    assert relative_error(render(accelerate(ours)), render(plain)) < LATENT_TOLERANCE
    assert Code.UNKNOWN_FORMAT in report(ours).codes and report(ours).plan_runs


def test_a_unet_in_torchao_keeps_its_result():
    ours, plain = (small_pipelines.sd() for _ in range(2))
    for each in (ours, plain):
        ao.quantize_(each.unet, ao.Int8WeightOnlyConfig(set_inductor_config=False))
    actual = small_pipelines.render(small_pipelines.fast(ours, vae=False))
    assert relative_error(actual, small_pipelines.render(plain)) < LATENT_TOLERANCE
    ran = report(ours)  # On the torch backend, a UNet has no plans until it is tuned.
    assert ran.engines and not ran.pytorch and (ran.plan_runs or ran.replays), str(ran)


@pytest.mark.parametrize("first", [True, False], ids=["cast before", "cast after"])
def test_layerwise_fp8(first, shared_store):
    ours = accelerate(cast(flux())) if first else cast(accelerate(flux()))
    small_pipelines.assert_differs(assert_wholly_on_plans(ours, cast(flux()), shared_store, "fp8"), render(flux()))
    assert ours.transformer.transformer_blocks[0].ff.net[2].weight.dtype == torch.float8_e4m3fn


def from_gguf(folder):
    import diffusers
    import gguf

    network = model("FluxTransformer2DModel", FLUX | {"pooled_projection_dim": 32})
    network.save_config(folder)
    writer, kind = gguf.GGUFWriter(folder / "flux.gguf", "flux"), gguf.GGMLQuantizationType.Q4_1
    for name, weight in network.state_dict().items():
        values, packs = weight.float().cpu().numpy(), "blocks." in name and weight.ndim == 2
        writer.add_tensor(name, gguf.quantize(values, kind) if packs else values, raw_dtype=kind if packs else None)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    pipeline, options = flux(), {"quantization_config": diffusers.GGUFQuantizationConfig(DTYPE), "torch_dtype": DTYPE}
    loaded = type(network).from_single_file(str(folder / "flux.gguf"), config=str(folder), **options)
    pipeline.transformer = loaded.to(DEVICE)
    return pipeline


@thorough
def test_gguf(tmp_path, shared_store):
    ours, plain = accelerate(from_gguf(tmp_path / "ours")), from_gguf(tmp_path / "plain")
    assert_wholly_on_plans(ours, plain, shared_store, "diffusers-gguf", LATENT_TOLERANCE if ON_GPU else 2e-3)


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_of_gguf_is_read_as_its_own_package_does(kind, monkeypatch):
    import gguf
    from diffusers.quantizers.gguf import utils

    monkeypatch.setattr(DIFFUSERS_GGUF, "code", utils)
    blocks = DIFFUSERS_GGUF.seeded_blocks(kind, (4, 256), torch.Generator().manual_seed(0)).view(4, -1)
    layer = utils.GGUFLinear(256, 4)
    layer.weight = utils.GGUFParameter(blocks, quant_type=gguf.GGMLQuantizationType[kind])
    actual = DIFFUSERS_GGUF.linear(torch.eye(256), own := stored(layer), None, False, settings_of(layer, own)).T
    assert relative_error(actual, torch.from_numpy(gguf.dequantize(blocks.numpy(), layer.weight.quant_type))) < 2e-3


def test_bitsandbytes_runs_between_the_plans():
    bnb = pytest.importorskip("bitsandbytes", reason="BITSANDBYTES IS ABSENT, so it was not tested.")
    ours, plain = flux(), flux()
    for network in (ours.transformer, plain.transformer):  # diffusers' own loader would want a GPU.
        for path, layer in layers_to_round(network).items():
            narrow = bnb.nn.Linear4bit(layer.in_features, layer.out_features, quant_type="nf4").to(DTYPE)
            narrow.load_state_dict(layer.state_dict())
            network.set_submodule(path, narrow.to(DEVICE))
    accelerate(ours)
    render(ours)
    assert relative_error(render(ours), render(plain)) < LATENT_TOLERANCE
    assert_ran_on_plans(report(ours))
    assert Code.FOREIGN_CODE in report(ours).codes and not report(ours).left_out


def test_our_own_int8_follows_a_lora_and_is_undone(shared_store):
    ours, plain, limit = accelerate(flux(), precision="int8"), flux(), PRECISIONS["int8"].block_limit
    without = assert_wholly_on_plans(ours, plain, shared_store, "int8", limit)
    assert relative_error(without, render(plain)) > 1e-4 and Code.LOSSY in report(ours).codes
    for each in (ours, plain):
        torch.manual_seed(1)
        each.transformer.add_adapter(peft.LoraConfig(target_modules=["to_v", "proj_mlp"], init_lora_weights=False))
        each.transformer.fuse_lora()
    actual = assert_wholly_on_plans(ours, plain, shared_store, "int8", limit)
    assert relative_error(actual, render(plain)) < relative_error(actual, without) / 3
    assert relative_error(render(trt_builder.restore(ours)), render(plain)) < 1e-6


@thorough
@pytest.mark.parametrize("way", ["torchao", "layerwise", "int8"])
def test_a_lora_that_is_not_fused_runs_between_the_plans(way):
    prepare = {"torchao": lambda each: in_torchao(each, "Int8WeightOnlyConfig"), "layerwise": cast}.get(way)
    ours, plain = flux(), flux()
    for each in (ours, plain):
        torch.manual_seed(1)
        each.transformer.add_adapter(peft.LoraConfig(target_modules=["to_v", "proj_mlp"], init_lora_weights=False))
        prepare and prepare(each)
    render(accelerate(ours, precision="default" if prepare else "int8"))
    error = relative_error(render(ours), render(plain))
    assert_ran_on_plans(report(ours))
    assert error < (LATENT_TOLERANCE if prepare else LATENT_LIMIT) and not report(ours).left_out, str(report(ours))


def test_int8_is_refused_for_what_is_quantised_already():
    with pytest.raises(UnsupportedModel):
        accelerate(cast(flux()), precision="int8")
