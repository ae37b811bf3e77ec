"""Real TensorRT-RTX plans for traced blocks. They need no GPU to build."""

from dataclasses import replace

import pytest
import torch
from small_models import AURAFLOW, FLUX, QWEN, SD3, SVD, WAN, with_int8_blocks
from workflow import CPU
from zoo import ZOO

from trt_builder import Profile
from trt_builder.backends import tensorrt, tensorrt_library
from trt_builder.backends.tactic import InputRanges
from trt_builder.compiler.export import export_part
from trt_builder.compiler.factory import factory_for
from trt_builder.compiler.process.request import Request
from trt_builder.compiler.traces import BlockTraces
from trt_builder.core.host import Architecture
from trt_builder.hosts.comfyui.adapters.describe_blocks import family_of
from trt_builder.hosts.comfyui.adapters.model import with_engines
from trt_builder.runtime.selection import Preferences
from trt_builder.service.orders import Target
from trt_builder.store import Spec, Store
from trt_builder.store.manifest import ATTENTION, Environment

pytestmark = pytest.mark.skipif(tensorrt_library.installed() != tensorrt_library.RTX, reason="TENSORRT-RTX IS ABSENT.")
MODELS = {small.name: small for small in (FLUX, SD3, AURAFLOW, WAN, SVD, QWEN)}
MODELS |= {name: ZOO[name] for name in ("Z-Image", "MiniMax H3")}
USUAL = FLUX.name, WAN.name, "Z-Image"


def build_each_part(spec, examples, tmp_path, monkeypatch):
    architecture = spec.architecture
    monkeypatch.setattr("comfy.cli_args.args.cpu", True)
    source, family = factory_for("comfyui", {}), family_of(architecture)
    network = family.prepare(source.network(architecture), spec)
    analysis = BlockTraces(network, family, source.host(), lambda call: source.call(network, architecture, call))
    analysis.trace(Request(spec, "", "cpu", {}, examples=tuple(examples)), Store(tmp_path), None, lambda: None)
    choices = [choice for choice in analysis.choices(spec) if choice.part != ATTENTION]
    assert len(choices) >= 2 and not any(trace.reason for trace in analysis.traces)
    for choice in choices:
        block, ranges = network.get_submodule(choice.block), InputRanges(choice.low, choice.usual, choice.high)
        graph = export_part(architecture, block, analysis.part_named(choice.part), *analysis.to_export(choice))
        assert len(tensorrt.build(graph, ranges, CPU, tmp_path)) > 1000
    return choices


@pytest.mark.parametrize("name", [x if x in USUAL else pytest.param(x, marks=pytest.mark.thorough) for x in MODELS])
def test_each_part_builds_for_a_wide_range_in_bfloat16_with_flux_in_fp8_and_z_image_in_int8(
    name, tmp_path, monkeypatch
):
    small, orders = MODELS[name], []
    model = small.load(torch.bfloat16, *[torch.float8_e4m3fn] * (small is FLUX))
    model = with_int8_blocks(model) if name == "Z-Image" else model
    monkeypatch.setattr(Target, "extend", lambda target, *order: orders.append(order[:2]))
    small.sample(with_engines(model, Preferences(backend="torch")))
    (ordered, examples), architecture = orders[0], orders[0][0].architecture
    spec = Spec(architecture, ordered.profile, ordered.call, Environment("tensorrt", "", "", ""), traced=True)
    choices = build_each_part(spec, examples, tmp_path, monkeypatch)
    assert max(max(high) / max(usual) for c in choices for usual, high in zip(c.usual, c.high, strict=True)) >= 8


@pytest.mark.parametrize("half", ["decoder", pytest.param("encoder", marks=pytest.mark.thorough)])
def test_each_part_of_an_image_vae_builds_for_all_its_sizes(half, tmp_path, monkeypatch):
    config = {"half": half, "ch": 128, "ch_mult": [1, 2], "num_res_blocks": 1, "z_channels": 4, "out_ch": 3}
    config |= {"in_channels": 3, "resolution": 256, "attn_resolutions": []}
    architecture, sides = Architecture("comfyui", "ldm-vae", f"VAE {half}", "bfloat16", config), (16, 512, 2560)
    profile = Profile.of(sides, sides)
    call = replace(profile.usual_call, batch=1)
    spec = Spec(architecture, profile, call, Environment("tensorrt", "", "", ""), traced=True)
    assert len(build_each_part(spec, (), tmp_path, monkeypatch)) >= 5
