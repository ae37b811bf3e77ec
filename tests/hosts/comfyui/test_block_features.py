"""LoRAs, ControlNets, patches, FP8 and small cards, for the models that run block by block."""

import types

import pytest
import torch
from machine import DEVICE, LATENT_TOLERANCE, ON_GPU, assert_ran_on_plans, facts_of, finish_builds
from safetensors.torch import save_file
from small_models import (
    DTYPE,
    FLUX,
    LOADABLE_FLUX,
    LOADABLE_WAN,
    QWEN,
    WAN,
    Small,
    assert_same,
    noise,
    with_block_lora,
)
from workflow import assert_honoured, loader, node, report
from zoo import ZOO

from trt_builder.bench.fixtures.quantised_files import in_scaled_fp8
from trt_builder.core.open_sizes import evaluate
from trt_builder.core.precisions import PRECISIONS
from trt_builder.core.reasons import Code
from trt_builder.cuda.card_times import CardTimes
from trt_builder.graph.block import block_graph
from trt_builder.models.accuracy import relative_error
from trt_builder.models.replica import StoredLinear
from trt_builder.runtime import dispatch
from trt_builder.runtime.block import replays, segment
from trt_builder.runtime.block.run import TracedRun
from trt_builder.runtime.engine import Engine
from trt_builder.weights.formats import format_of
from trt_builder.weights.seeded import seed_weights

sample = FLUX.sample


def timed_at(monkeypatch, part_ms, launch_ms=None):
    monkeypatch.setattr(Engine, "typical_ms", lambda *_: part_ms)
    monkeypatch.setattr(CardTimes, "ms", lambda *_: None)
    monkeypatch.setattr(replays, "copy_ms", lambda size, device: 0)
    monkeypatch.setattr(segment, "upload_ms", lambda size, device: 0)
    if launch_ms is not None:
        monkeypatch.setattr(Engine, "launch_ms", lambda *_: launch_ms)


def assert_honours(change, model, **request):
    fast = change(loader(model))
    assert_honoured(fast, sample(fast, **request), sample(change(model), **request), sample(model))
    assert not report(fast).notes


def test_a_lora_before_or_after_the_loader_and_gone_again(flux):
    assert_honours(with_block_lora, flux)
    before = loader(with_block_lora(flux, 0.5))
    assert_honoured(before, sample(before), sample(with_block_lora(flux, 0.5)), sample(flux))
    assert relative_error(sample(loader(flux)), sample(flux)) < LATENT_TOLERANCE


def test_attention_to_a_short_prompt_counts_for_little_of_a_blocks_time(shared_store):
    engine = shared_store.open(WAN.build(WAN.load()))
    graph = block_graph(engine.traces[0].graph)
    own, to_prompt = (evaluate(x.shapes[1][-2], graph.sizes.example) for x in graph.steps if x.what in graph.calls)
    shares = [share for name, share in graph.timed if name == "attention"]
    assert to_prompt < own and shares == pytest.approx([1, to_prompt / own])


def test_a_controlnet_runs_on_an_engine(classic_vram, flux):
    import comfy.controlnet
    from comfy.ldm.flux.controlnet import ControlNetFlux

    config = FLUX.config | {"depth": 1, "depth_single_blocks": 1, "guidance_embed": False}
    network = ControlNetFlux(**config, dtype=DTYPE, device="meta", operations=comfy.ops.manual_cast)
    control = comfy.controlnet.ControlNet(seed_weights(network, DEVICE), load_device=DEVICE, extra_conds=["y"])
    control.set_cond_hint(noise(1, 3, 64, 64))
    fast = loader(flux)
    assert_honoured(fast, sample(fast, control=control), sample(flux, control=control), sample(flux))
    assert_ran_on_plans(*report(fast).controlnets)


@pytest.mark.parametrize("stored", [None, torch.float8_e4m3fn], ids=str)
def test_qwens_controlnet_in_16_bits_beside_a_model_in_any_format(classic_vram, stored):
    import comfy.controlnet
    from comfy.ldm.qwen_image.controlnet import QwenImageControlNetModel

    network = QwenImageControlNetModel(**QWEN.config, dtype=DTYPE, device="meta", operations=comfy.ops.manual_cast)
    control = comfy.controlnet.ControlNet(seed_weights(network, DEVICE), load_device=DEVICE, compression_ratio=1)
    control.set_cond_hint(noise(1, 16, 8, 8))
    control.preprocess_image = lambda hint: hint[:, :, None]  # As its VAE would give it.
    fast = loader(model := QWEN.load(stored=stored), "build in background")
    QWEN.sample(fast, control=control)
    finish_builds()
    actual, expected = (QWEN.sample(each, control=control) for each in (fast, model))
    assert_honoured(fast, actual, expected, QWEN.sample(model))
    assert_ran_on_plans(*report(fast).controlnets)


def test_z_images_fun_controlnet(classic_vram):
    import comfy.model_patcher
    from comfy.ldm.lumina.controlnet import ZImage_Control
    from comfy_extras.nodes_model_patch import ZImageFunControlnet

    def controlled(model):
        return ZImageFunControlnet().diffsynth_controlnet(model, patch, vae, noise(1, 64, 64, 3))[0]

    zimage = ZOO["Z-Image"]
    widths = {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "n_control_layers": 30}
    network = ZImage_Control(**widths, dtype=DTYPE, device="meta", operations=comfy.ops.manual_cast)
    patch = comfy.model_patcher.ModelPatcher(seed_weights(network, DEVICE), DEVICE, DEVICE)
    vae = types.SimpleNamespace(encode=lambda pixels: noise(1, 16, 8, 8), spacial_compression_encode=lambda: 8)
    fast = controlled(node("TensorRTLoader").load(model := zimage.load(), wait=True)[0])
    assert_honoured(fast, zimage.sample(fast), zimage.sample(controlled(model)), zimage.sample(model))
    assert_ran_on_plans(*report(fast).controlnets)


def test_blocks_that_are_called_by_other_methods_than_forward():
    animate = Small("WAN_Animate2", WAN.config | {"model_type": "animate2", "in_dim": 36}, frames=9, cfg=1.0)
    fast, pose = node("TensorRTLoader").load(model := animate.load(), wait=True)[0], noise(1, 16, 2, 8, 8)
    posed = assert_same(animate.sample, fast, model, pose_video_latent=pose)
    assert relative_error(assert_same(animate.sample, fast, model), posed) > 0.002
    assert not any(callable(x) for block in model.model.diffusion_model.blocks for x in vars(block).values())


def test_a_step_cache_that_replaces_blocks(flux):
    """It relies on Flux's blocks writing into their input."""

    def cached(model):
        clone, kept = model.clone(), []

        def block(given, extra):
            if float(given["transformer_options"]["sigmas"][0]) < 0.5:
                return {"img": given["img"] + kept[-1], "txt": given["txt"]}
            before = given["img"].clone()
            result = extra["original_block"](given)
            kept.append(given["img"] - before)
            return result

        clone.set_model_patch_replace(block, "dit", "double_block", 1)
        clone.model_options["transformer_options"]["threshold_of_that_pack"] = 0.4
        return clone

    fast = cached(loader(flux))
    assert_honoured(fast, sample(fast, steps=6), sample(cached(flux), steps=6), sample(flux, steps=6))
    assert not report(fast).notes


def test_blocks_whose_functions_another_pack_has_replaced_run_in_pytorch(flux, monkeypatch):
    fast = loader(flux, "use PyTorch")
    without = sample(fast)
    monkeypatch.setattr("comfy.ldm.flux.math.apply_rope", lambda q, k, rotations: (q, -k))
    actual = sample(fast)
    assert "apply_rope" in facts_of(report(fast), Code.FUNCTION_REPLACED) and not report(fast).plan_runs
    assert relative_error(actual, sample(flux)) < LATENT_TOLERANCE and relative_error(actual, without) > 0.002


def test_each_kind_of_block_is_checked_once_for_new_weights(either_vram, flux, monkeypatch):
    import comfy.model_management

    checked, reference = [], segment.TracedBlock.reference
    monkeypatch.setattr(segment.TracedBlock, "reference", lambda it: checked.append(it) or reference(it))
    fast = loader(flux)
    for request in ({}, {"tokens": 7}, {"width": 96}):
        assert_same(sample, fast, flux, **request)
        comfy.model_management.unload_all_models()
    assert len(checked) == 2
    assert_same(sample, with_block_lora(fast), with_block_lora(flux))
    assert len(checked) == 4


def test_a_wrong_plan_never_reaches_the_image(flux, monkeypatch):
    compute = dispatch.Dispatch._compute

    def wrong(self, choice, part, block, inputs):
        return tuple(-x if "linear2.weight" in part.layers else x for x in compute(self, choice, part, block, inputs))

    monkeypatch.setattr(dispatch.Dispatch, "_compute", wrong)
    fast = loader(flux)
    assert relative_error(sample(fast), sample(flux)) < LATENT_TOLERANCE
    assert report(fast).left_out == 2 * 3 and Code.BLOCKS_SET_ASIDE in report(fast).codes and report(fast).plan_runs


@pytest.mark.parametrize("has_a_callback", [False, True])
def test_a_prompt_goes_to_the_card_once_unless_other_code_runs_between_the_steps(flux, monkeypatch, has_a_callback):
    def uploaded(prompt, device):
        """Float64 stands for the card."""
        from_ram.append(prompt.dtype != torch.float64)
        return prompt.to(device, torch.float64)

    from_ram, fast = [], loader(flux)
    monkeypatch.setattr("trt_builder.hosts.comfyui.adapters.model.uploaded", uploaded)
    assert_same(sample, fast, flux, steps=5, on_step=(lambda step: None) if has_a_callback else None)
    assert sum(from_ram) == (5 if has_a_callback else len(["positive", "negative"]))


@pytest.mark.parametrize(("lora", "graphs"), [(False, True), (False, False), (True, True)])
def test_a_model_larger_than_the_card(classic_vram, flux, monkeypatch, lora, graphs):
    import comfy.model_management

    timed_at(monkeypatch, 1, launch_ms=1e6 * graphs)
    model = with_block_lora(flux) if lora else flux
    expected, load = sample(model), comfy.model_management.LoadedModel.model_load
    comfy.model_management.unload_all_models()
    monkeypatch.setattr(
        comfy.model_management.LoadedModel, "model_load", lambda self, memory=0, **kw: load(self, flux.size // 4, **kw)
    )
    fast = loader(model)
    assert relative_error(sample(fast), expected) < LATENT_TOLERANCE and flux.model.model_lowvram
    assert_ran_on_plans(report(fast))
    assert not report(fast).notes and bool(report(fast).streamed) == ON_GPU
    assert report(fast).block_replays == 3 * 4 * graphs


@pytest.fixture(scope="module")
def fp8_files(tmp_path_factory):
    weights = LOADABLE_FLUX.load().model.diffusion_model.cpu().state_dict()
    files = {"plain": {name: weight.to(torch.float8_e4m3fn) for name, weight in weights.items()}}
    files["scaled"] = in_scaled_fp8(weights, full_precision_matrix_mult=True)
    folder = tmp_path_factory.mktemp("fp8")
    for name, tensors in files.items():
        save_file(tensors, folder / f"{name}.safetensors")
    return folder


@pytest.mark.parametrize("form", [pytest.param("plain", marks=pytest.mark.thorough), "scaled"])
def test_fp8_weights_are_bound_as_they_are_stored(classic_vram, fp8_files, monkeypatch, form):
    import comfy.sd

    options = {"dtype": torch.float8_e4m3fn} if form == "plain" else {}
    model = comfy.sd.load_diffusion_model(str(fp8_files / f"{form}.safetensors"), options)
    assert FLUX.build(model).startswith("fluxfp8-")
    compute, bound = dispatch.Dispatch._compute, []

    def noting(self, choice, part, block, inputs):
        bound.extend((w.dtype, w.data_ptr()) for w in part.weights(block).values() if w.ndim == 2)
        return compute(self, choice, part, block, inputs)

    monkeypatch.setattr(dispatch.Dispatch, "_compute", noting)
    fast = loader(model)
    without = sample(fast)  # Its graphs read weights that the LoRA then replaces.
    assert_honoured(fast, sample(with_block_lora(fast)), sample(with_block_lora(model)), without)
    assert not report(fast).notes
    bound.clear()
    timed_at(monkeypatch, 1, launch_ms=0)  # A shared graph reads copies.
    comfy.model_management.unload_all_models()
    sample(loader(model))
    stored = {getattr(weight, "_qdata", weight).data_ptr() for weight in model.model.parameters()}
    assert bound and all(dtype == torch.float8_e4m3fn and address in stored for dtype, address in bound)


def test_scaled_fp8_in_the_format_of_older_files(tmp_path):
    import comfy.sd

    wan = LOADABLE_WAN
    scaled = in_scaled_fp8(wan.load().model.diffusion_model.cpu().state_dict())
    tensors = {name.replace("weight_scale", "scale_weight"): x for name, x in scaled.items() if "quant" not in name}
    tensors["scaled_fp8"] = torch.zeros(2, dtype=torch.float8_e4m3fn)  # Two elements ask for full precision.
    save_file(tensors, tmp_path / "wan.safetensors")
    model = comfy.sd.load_diffusion_model(str(tmp_path / "wan.safetensors"))
    assert wan.build(model).startswith("wanfp8-")
    assert_same(wan.sample, loader(model), model)


def test_products_in_fp8_are_near_the_truth():
    layer, x = StoredLinear(64, 32, format_of(torch.float8_e4m3fn), round_inputs=True), noise(2, 16, 64).to(DEVICE)
    layer._parameters.update(weight=(noise(32, 64) * 20).to(DEVICE, torch.float8_e4m3fn), bias=noise(32).to(DEVICE))
    layer._parameters.update(weight_scale=x.new_full((1,), 0.01), input_scale=x.new_full((1,), 0.1))
    assert 0.01 < relative_error(layer(x.bfloat16()), layer(x)) < PRECISIONS["fp8"].call_limit / 3


def test_an_engine_takes_references_that_it_was_not_built_for(flux):
    assert_same(sample, loader(flux), flux, reference_latents=[noise(1, 16, 4, 6)])


@pytest.mark.parametrize("where", ["a plan", "the host's own code"])
def test_running_out_of_memory_ends_the_image_in_pytorch(flux, monkeypatch, where):
    fast, expected = loader(flux), sample(flux)
    accelerator, last = fast.get_attachment("trt_builder"), type(flux.model.diffusion_model.final_layer)
    sample(fast, width=88)
    owner, name = (dispatch.Dispatch, "part") if where == "a plan" else (last, "forward")
    real = getattr(owner, name)

    def greedy(*args, **kwargs):
        if accelerator.holds_memory:
            raise torch.OutOfMemoryError
        return real(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, greedy)
        assert relative_error(sample(fast), expected) < LATENT_TOLERANCE
    assert Code.OUT_OF_MEMORY in report(fast).codes and not accelerator.holds_memory and not report(fast).engines
    assert_same(sample, fast, flux)


def test_a_call_in_which_no_plan_ran_is_not_the_engines(flux, monkeypatch):
    monkeypatch.setattr(dispatch, "is_compiled", lambda choice, inputs: False)
    fast = loader(flux, "use PyTorch")
    assert relative_error(sample(fast), sample(flux)) < LATENT_TOLERANCE
    assert not report(fast).engines and report(fast).pytorch.total() == 3


def test_while_its_engine_is_being_built_the_loaders_watch_one_call_of_each_size(own_store, monkeypatch):
    learn, watched, model = TracedRun._learn, [], FLUX.load()
    monkeypatch.setattr(TracedRun, "_learn", lambda *given: watched.append(None) or learn(*given))
    first, second = (loader(model, "build in background") for _ in range(2))
    for fast, width, calls in ((first, 64, 3), (first, 64, 0), (second, 64, 0), (second, 80, 1), (first, 80, 0)):
        watched.clear()
        assert torch.equal(sample(fast, width=width), sample(model, width=width))
        assert len(watched) == 4 * calls and list(report(fast).fallbacks.values()) == [3]
        assert Code.BEING_BUILT in report(fast).codes
    finish_builds()
    assert_same(sample, second, model, width=80)
