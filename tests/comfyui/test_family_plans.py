"""Real TensorRT-RTX plans for models that run block by block. They need no GPU to build."""

import functools

import pytest
import torch
from small_models import AURAFLOW, FLUX, PIXART, QWEN, SD3, SVD, WAN
from workflow import CPU

from trt_builder import Profile
from trt_builder.backends import tensorrt, tensorrt_library
from trt_builder.backends.tactic import InputRanges
from trt_builder.compiler.blueprint import blueprint
from trt_builder.compiler.export import export_part
from trt_builder.compiler.survey import Survey
from trt_builder.hosts.comfyui.block_calls import shape_of, usual_call
from trt_builder.hosts.comfyui.describe import describe
from trt_builder.hosts.comfyui.describe_blocks import family_of
from trt_builder.store import Spec

pytestmark = pytest.mark.skipif(tensorrt_library.installed() != tensorrt_library.RTX, reason="TENSORRT-RTX IS ABSENT.")


@pytest.fixture
def build_plans(tmp_path, monkeypatch):
    """Builds a ranged plan for each part, and returns how many."""
    monkeypatch.setattr("comfy.cli_args.args.cpu", True)

    def build(architecture, profile, call):
        source, family = blueprint("comfyui", {}), family_of(architecture)
        spec = Spec(architecture, profile, call, None, block_by_block=True)
        network = family.prepare(source.network(architecture), spec)
        survey = Survey(network, family, functools.partial(source.call, network, architecture))
        ranged = {choice.part: choice for choice in reversed(survey.choices(spec)) if not choice.exact}
        for choice in ranged.values():
            block, ranges = network.get_submodule(choice.block), InputRanges(choice.low, choice.usual, choice.high)
            with source.host().tracing():
                graph = export_part(architecture, block, choice.part, *survey.to_trace(choice, spec))
            assert len(tensorrt.build(graph, ranges, CPU, tmp_path)) > 10_000
        return len(ranged)

    return build


@pytest.mark.parametrize("small", [FLUX, SD3, AURAFLOW, WAN, SVD], ids=lambda small: small.name)
def test_each_part_builds_in_bfloat16_and_flux_with_fp8_weights(small, build_plans):
    architecture = describe(small.load(torch.bfloat16, torch.float8_e4m3fn if small is FLUX else None))
    profile = Profile.of((64, 64, 128), 64, frames=small.frames)
    assert build_plans(architecture, profile, usual_call(architecture, profile)) >= 2


@pytest.mark.parametrize(("small", "width"), [(PIXART, 512), (QWEN, 64)], ids=["PixArt", "Qwen-Image"])
def test_the_block_of_a_model_that_no_family_describes_builds(small, width, build_plans):
    model, calls = small.load(torch.bfloat16), []
    model.model.diffusion_model.register_forward_pre_hook(
        lambda network, args, kwargs: calls.append({"latent": args[0], "timestep": args[1], **kwargs}), with_kwargs=True
    )
    small.sample(model, width=width, steps=1)
    architecture = describe(model)
    assert build_plans(architecture, Profile.of(width, 64), shape_of(architecture, calls[0])) == 1
