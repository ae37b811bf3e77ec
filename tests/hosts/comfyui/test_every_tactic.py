"""Each tactic compiles each traced part that it claims. That needs no GPU, also for TensorRT-RTX."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from machine import DEVICE, ON_GPU
from small_models import AURAFLOW, SD3, SVD, with_int8_blocks
from zoo import ZOO

from trt_builder import Profile
from trt_builder.backends import INDUCTOR, INDUCTOR_FP8, INDUCTOR_INT8, TENSORRT, int8, tensorrt_library
from trt_builder.backends.registry import TACTICS
from trt_builder.compiler.context import BuildContext
from trt_builder.compiler.plans import Plans
from trt_builder.compiler.process import tasks
from trt_builder.compiler.process.request import Request
from trt_builder.compiler.process.workers import Workers
from trt_builder.core.host import Architecture
from trt_builder.hosts.comfyui.adapters.model import with_engines
from trt_builder.hosts.comfyui.weights import classic
from trt_builder.runtime.selection import Preferences
from trt_builder.service.orders import Target
from trt_builder.store import Spec
from trt_builder.store.manifest import Environment

pytestmark = pytest.mark.skipif(tensorrt_library.installed() != tensorrt_library.RTX, reason="TENSORRT-RTX IS ABSENT.")
MODELS = ZOO | {small.name: small for small in (SD3, AURAFLOW, SVD)}
FORMATS = {
    "bfloat16": lambda small: small.load(torch.bfloat16),
    "int8": lambda small: with_int8_blocks(small.load(torch.bfloat16)),
    "fp8": lambda small: small.load(torch.bfloat16, torch.float8_e4m3fn),
}
OURS = {"int8": {INDUCTOR_INT8}, "fp8": {INDUCTOR_FP8}}
USUAL = {("MiniMax H3", "int8"), ("Z-Image", "int8"), ("Flux.2", "fp8"), ("Wan from text", "bfloat16")}
"""Each takes some ten seconds, so the others are left to `make test-thorough`."""
NOT_IN_PLAIN_FP8 = "ACE-Step 1.5", "MiniMax H3", SD3.name
"""ComfyUI itself fails on these if every weight is in FP8."""
ON_TENSORRT = Environment(TENSORRT, "", "", "")


@pytest.fixture
def compile_all(own_store, monkeypatch, inductor_writes_triton):
    """Gives the choices of a build, and the tactics that compiled them."""

    def run(spec, examples=()):
        monkeypatch.setattr("comfy.cli_args.args.cpu", True)
        monkeypatch.setattr(int8, "triton_multiplies_int8", lambda device: True)
        monkeypatch.setattr(tasks, "_networks", {})
        if not ON_GPU:  # TensorRT-RTX builds a plan without a card, but cannot load it.
            loaded = SimpleNamespace(kernel=id, cache=lambda: None)
            monkeypatch.setitem(TACTICS, TENSORRT, replace(TACTICS[TENSORRT], load=lambda *given: loaded))
        request = Request(spec, str(own_store.home), str(DEVICE), {}, examples=tuple(examples))
        with own_store.staging() as staging, torch.inference_mode(False), torch.no_grad():
            context, here = BuildContext(request, own_store, staging), Workers(request, 0, on_device=False)
            context.analysis.trace(request, own_store, None, lambda: None)
            assert not {trace.reason for trace in context.traces} - {()}
            choices = [choice for choice in context.analysis.choices(spec) if context.part(choice)]
            wanted = [(x, tactic) for x in choices for tactic in context.tactics_for(x) if tactic.load]
            for (choice, tactic), result in zip(wanted, Plans(context, here, here).make(wanted, id), strict=True):
                if isinstance(result, BaseException):
                    raise AssertionError(f"{tactic.name} did not compile {choice}") from result
                assert result.plan.size > 1000
        return choices, {tactic.name for _, tactic in wanted}

    return run


@pytest.mark.parametrize(
    ("name", "form"),
    [
        pytest.param(name, form, marks=() if (name, form) in USUAL else pytest.mark.thorough)
        for name in MODELS
        for form in FORMATS
        if form != "fp8" or name not in NOT_IN_PLAIN_FP8
    ],
)
def test_a_transformer_in_each_format(name, form, compile_all, monkeypatch):
    small, orders = MODELS[name], []
    monkeypatch.setattr(classic, "rounds_inputs", lambda layer: form == "fp8" or None)  # As on a card that has FP8.
    monkeypatch.setattr(Target, "extend", lambda target, *order, **more: orders.append(order[:2]))
    small.sample(with_engines(FORMATS[form](small), Preferences(backend="torch")))
    examples = [example for _, some in orders for example in some]
    choices, tactics = compile_all(replace(orders[0][0], environment=ON_TENSORRT), examples)
    assert tactics == {TENSORRT, INDUCTOR} | OURS.get(form, set())
    assert max(max(high) / max(usual) for c in choices for usual, high in zip(c.usual, c.high, strict=True)) >= 8


@pytest.mark.parametrize("half", ["decoder", pytest.param("encoder", marks=pytest.mark.thorough)])
def test_an_image_vae_for_all_its_sizes(half, compile_all):
    config = {"half": half, "ch": 128, "ch_mult": [1, 2], "num_res_blocks": 1, "z_channels": 4, "out_ch": 3}
    config |= {"in_channels": 3, "resolution": 256, "attn_resolutions": []}
    architecture, sides = Architecture("comfyui", "ldm-vae", f"VAE {half}", "bfloat16", config), (16, 512, 2560)
    profile = Profile.of(sides, sides)
    choices, tactics = compile_all(
        Spec(architecture, profile, replace(profile.usual_call, batch=1), ON_TENSORRT, traced=True)
    )
    assert len(choices) >= 5 and tactics == {TENSORRT, INDUCTOR}
