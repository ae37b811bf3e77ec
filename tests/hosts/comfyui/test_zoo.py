"""Every architecture equals ComfyUI alone, on plans, from the loader alone. `make test-zoo` takes all of them."""

import os

import pytest
import torch
import torch.nn.functional as F
from machine import LATENT_TOLERANCE, ON_GPU, assert_ran_on_plans, finish_builds, no_tensor_left_to_the_collector
from torch.overrides import TorchFunctionMode
from workflow import IS_TODAYS, report
from zoo import ZOO

from trt_builder.core.reasons import Code
from trt_builder.hosts.comfyui.adapters.model import with_engines
from trt_builder.models.accuracy import relative_error
from trt_builder.runtime.selection import Preferences
from trt_builder.service.jobs import JOBS

# Between them: sound, masks, grouped heads, dataclasses, sizes as integers, references, and experts.
A_THIRD = [
    "ACE-Step 1.5",
    "Cosmos Predict2",
    "Flux.2 editing",
    "HiDream",
    "Krea 2",
    "MiniMax H3",
    "Wan VACE",
    "Z-Image",
]
MOST_USED = ["Flux 3", "Flux.2", "Krea 2", "LTX-2", "MiniMax H3", "Qwen-Image 2.1", "Wan from an image", "Z-Image"]
BACKEND = os.environ.get("TRT_BUILDER_TEST_ZOO")


class Products(TorchFunctionMode):
    """Counts the multiplications that PyTorch does with the weights of some layers."""

    def __init__(self, layers):
        super().__init__()
        self.addresses, self.count = {weight.data_ptr() for layer in layers for weight in layer.parameters(False)}, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear and args[1].data_ptr() in self.addresses:
            self.count += args[0].numel() * len(args[1])
        return func(*args, **(kwargs or {}))


def counted(architecture, model, blocks, request):
    """In the steps. Some models refine the prompt before them, once."""
    products = Products(layer for block in blocks for path, layer in block.named_modules() if "ff_i" not in path)

    def counting(executor, *args, **kwargs):
        with products:
            return executor(*args, **kwargs)

    model.add_wrapper_with_key("sampler_sample", "count", counting)
    result = architecture.sample(model, **request)
    model.remove_wrappers_with_key("sampler_sample", "count")
    return result, products.count


@pytest.mark.parametrize("name", ZOO if BACKEND else MOST_USED if IS_TODAYS else A_THIRD)
@pytest.mark.each_comfyui
def test_on_plans_at_any_size_and_prompt(name, own_store, record_property):
    architecture = ZOO[name]
    model = architecture.load()
    fast = with_engines(model, Preferences(backend=BACKEND or "auto"))
    architecture.sample(fast)
    finish_builds()
    builds, blocks = JOBS.of(own_store), fast.get_attachment("trt_builder").network.first_blocks
    for request in ({}, {"tokens": (21, 5), "width": 192}):
        first = architecture.sample(fast, **request)  # In it, the host also runs one block of each kind.
        assert_ran_on_plans(report(fast))
        assert not report(fast).notes
        record_property("in PyTorch", report(fast).within_blocks)
        actual, ours = counted(architecture, fast, blocks, request)
        expected, theirs = counted(architecture, model, blocks, request)
        record_property("error", error := relative_error(actual, expected))
        assert error < LATENT_TOLERANCE
        if ON_GPU and report(fast).within_blocks:  # A checked block's call-outs get the host's values, not the plans'.
            assert relative_error(first, actual) < 1e-3
        else:
            assert torch.allclose(first, actual, atol=1e-3)
        if not ON_GPU:  # There, the host computes with copies. HiDream's experts are left out of the count.
            record_property("on plans", 1 - ours / theirs)
            assert ours <= 0.1 * theirs
    assert JOBS.of(own_store) == builds
    architecture.sample(fast)
    with no_tensor_left_to_the_collector():
        architecture.sample(fast)


def test_a_sound_that_is_not_finite_is_noticed():
    model, calls = ZOO["LTX-2"].load(), []

    def overflow_in_the_last_step(layer, inputs, result):
        calls.append(None)
        return result * torch.nan if len(calls) == 2 else result

    model.model.diffusion_model.audio_proj_out.register_forward_hook(overflow_in_the_last_step)
    fast = with_engines(model, Preferences(when_no_engine_fits="use PyTorch"))
    assert 0 < ZOO["LTX-2"].sample(fast).isnan().float().mean() < 1 and Code.OVERFLOW in report(fast).codes


@pytest.mark.parametrize("name", ["Wan from text", "Krea 2", pytest.param("LTX-2", marks=pytest.mark.thorough)])
def test_with_every_weight_in_fp8_as_the_loaders_weight_dtype_makes_them(name, own_store):
    model = ZOO[name].load(stored=torch.float8_e4m3fn)
    ZOO[name].sample(fast := with_engines(model, Preferences(backend=BACKEND or "auto")))
    finish_builds()
    assert relative_error(ZOO[name].sample(fast), ZOO[name].sample(model)) < LATENT_TOLERANCE
    assert_ran_on_plans(report(fast))
    assert not report(fast).left_out and Code.READS_PACKED_WEIGHT not in report(fast).codes
