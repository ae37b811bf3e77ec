"""What engines cannot speed up runs as it does without the pack, and the node says why."""

import copy
import errno

import pytest
import torch
from machine import LATENT_TOLERANCE
from small_models import FLUX
from workflow import CPU, build, load_checkpoint, loader, node, report, sample, vae_loader

from trt_builder.core.errors import BadProfile, NoEngineFits, TRTBuilderError, UnknownOption
from trt_builder.hosts.comfyui import running
from trt_builder.hosts.comfyui.panel.node_states import STATES
from trt_builder.hosts.comfyui.panel.node_texts import text_of
from trt_builder.models.accuracy import relative_error
from trt_builder.service.jobs import JOBS

LENIENT = ["build in background", "use PyTorch"]


def assert_passes_through(model, said, **inputs):
    STATES.clear()
    assert node("BuildTRTEngine").build(model, wait=True, node_id="5", **inputs) == (model, "auto")
    assert text_of("5").startswith("No engine is built.") and said in text_of("5")
    for policy in LENIENT:
        assert loader(model, policy, engine="auto", **inputs) is model
        assert text_of("7").startswith("PyTorch runs.") and said in text_of("7")
    with pytest.raises(TRTBuilderError, match=said):
        loader(model, "stop with an error", **inputs)
    assert not JOBS.pending(running.store())


def test_a_unet_in_fp8(checkpoint_file):
    import comfy.sd

    options = {"output_vae": False, "output_clip": False, "model_options": {"dtype": torch.float8_e4m3fn}}
    assert_passes_through(comfy.sd.load_checkpoint_guess_config(str(checkpoint_file), **options)[0], "float8_e4m3fn")


def test_a_model_of_another_pack():
    import comfy.model_patcher
    import comfy.supported_models

    theirs = torch.nn.Module()
    theirs.model_config = comfy.supported_models.Flux({})
    assert_passes_through(comfy.model_patcher.ModelPatcher(theirs, CPU, CPU), "Flux model is not one of ComfyUI")


def test_a_precision_that_the_weights_do_not_have(fp8):
    assert_passes_through(FLUX.load(), "weight_dtype of Load Diffusion Model", precision="fp8")


def test_a_build_that_fails_while_the_node_waits(checkpoint_file, own_store, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.EIO, "The disk is gone")

    monkeypatch.setattr("trt_builder.service.process._start", fail)
    assert build(load_checkpoint(checkpoint_file), node_id="5") == "auto"
    assert "The disk is gone" in text_of("5")


def test_a_vae_without_blocks():
    import comfy.sd

    vae = comfy.sd.VAE(sd={"pixel_space_vae": torch.ones(1)})
    assert vae_loader(vae) is vae and "no repeated blocks" in text_of("9")


@pytest.mark.parametrize("policy", LENIENT)
def test_a_wrong_input_raises(model, policy):
    with pytest.raises(NoEngineFits, match="no such engine"):
        loader(model, policy, engine="gone")
    with pytest.raises(UnknownOption, match="int3"):
        loader(model, policy, precision="int3")
    with pytest.raises(BadProfile, match="makes no video"):
        build(model, frames=9)


def compiled(model):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    set_torch_compile_wrapper(model, backend="eager")


def with_autocast(model):
    def wrapper(executor, *args, **kwargs):
        with torch.autocast(args[0].device.type, torch.bfloat16):
            return executor(*args, **kwargs)

    model.add_wrapper("diffusion_model", wrapper)


def with_another_network(model):
    model.add_object_patch("diffusion_model", copy.deepcopy(model.model.diffusion_model))


@pytest.mark.parametrize("obstacle", [compiled, with_autocast, with_another_network])
def test_stop_with_an_error_stops_whatever_the_cause(classic_vram, model, obstacle):
    strict, lenient, plain = loader(model), loader(model, "use PyTorch"), model.clone()
    for each in (strict, lenient, plain):
        obstacle(each)
    with pytest.raises(NoEngineFits, match="change when_no_engine_fits"):
        sample(strict, steps=1)
    assert relative_error(sample(lenient, steps=1), sample(plain, steps=1)) < LATENT_TOLERANCE
    assert not report(lenient).engines
