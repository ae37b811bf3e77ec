"""Weights that a library which we do not know has quantised into a tensor subclass."""

import pytest
import small_pipelines
import small_transformers
import torch
import torch.nn.functional as F
from machine import LATENT_TOLERANCE

import trt_builder
from trt_builder.core.reasons import Code
from trt_builder.models.accuracy import relative_error


class Quantised(torch.Tensor):
    """It has the inner tensors of our INT8 or FP8, with another meaning. Like torchao's, it knows few operators."""

    def __new__(cls, codes, offset):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=offset.dtype, device=codes.device)

    def __init__(self, codes, offset):
        self.codes, self.offset = codes, offset

    def __tensor_flatten__(self):
        return ["codes", "offset"], None

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return func(args[0], args[1].codes.to(args[0].dtype) / 128 + args[1].offset, *args[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.detach.default:
            raise NotImplementedError(func)
        return cls(args[0].codes, args[0].offset)


def quantised(pipeline, dtype):
    networks = (each for each in pipeline.components.values() if isinstance(each, torch.nn.Module))
    for layer in (layer for network in networks for layer in network.modules() if type(layer) is torch.nn.Linear):
        weight = layer.weight.detach()
        codes = (weight * 128).clamp(-127, 127).to(dtype)
        layer.weight = torch.nn.Parameter(Quantised(codes, weight.new_full((), 0.001)), requires_grad=False)
    return pipeline


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_a_transformer_runs_and_the_report_says_why_in_pytorch(dtype):
    ours, plain = (quantised(small_transformers.flux(), dtype) for _ in range(2))
    actual = small_transformers.render(trt_builder.accelerate(ours))
    assert relative_error(actual, small_transformers.render(plain)) < LATENT_TOLERANCE
    assert Code.UNKNOWN_FORMAT in trt_builder.report(ours).codes and trt_builder.report(ours).plan_runs


def test_a_unet_and_its_vae_run_and_the_report_says_why_in_pytorch():
    ours, plain = (quantised(small_pipelines.sd(), torch.int8) for _ in range(2))
    actual = small_pipelines.render(small_pipelines.fast(ours))
    assert relative_error(actual, small_pipelines.render(plain)) < LATENT_TOLERANCE
    assert Code.UNKNOWN_FORMAT in trt_builder.report(ours).codes and trt_builder.report(ours).plan_runs
