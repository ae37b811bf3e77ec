"""ONNX Runtime's providers for the GPU."""

import onnx
import onnxruntime
import pytest
import torch
from machine import CALL_TOLERANCE, ON_GPU, assert_ran_on_plans
from unets import RANGED, call, unet

import trt_builder
from trt_builder.backends import onnxruntime as backend
from trt_builder.backends import onnxruntime_providers as providers
from trt_builder.backends.tactic import InputRanges
from trt_builder.core.errors import BackendUnavailable
from trt_builder.models.accuracy import relative_error

HAS_CUDA = ON_GPU and providers.CUDA in onnxruntime.get_available_providers()
GRAPH = '<ir_version: 9, opset_import: ["": 20]> g (float[n, 4] operand0) => (float[n, 4] y) { y = Softmax(operand0) }'


def session(*wanted):
    graph = onnx.parser.parse_model(GRAPH).SerializeToString()
    return onnxruntime.InferenceSession(graph, backend._session_options(), providers=[*wanted, providers.CPU])


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_does_not_load_is_an_error():
    if (dropped := session(providers.TENSORRT)).get_providers()[0] == providers.TENSORRT:
        pytest.skip("The TensorRT provider loads here.")
    with pytest.raises(BackendUnavailable, match="fell back to CPUExecutionProvider"):
        providers.require_in_use(dropped, providers.TENSORRT)


def test_operators_on_the_cpu_are_seen():
    assert providers.heavy_operators_on_the_cpu(session()) == ["Softmax"]


@pytest.mark.skipif(providers.CUDA in onnxruntime.get_available_providers(), reason="It has the CUDA provider.")
def test_the_package_for_the_cpu_is_refused_on_a_card():
    with pytest.raises(BackendUnavailable, match="pip install onnxruntime-gpu"):
        providers.provider_for("cuda")


def test_the_tensorrt_provider_gets_the_ranges_of_the_inputs_that_vary():
    ranges = InputRanges(((1, 8), (3,)), ((2, 8), (3,)), ((4, 8), (3,)))
    assert list(backend.profile_options(ranges).values()) == ["operand0:1x8", "operand0:2x8", "operand0:4x8"]


@pytest.mark.skipif(not HAS_CUDA, reason="ONNX RUNTIME'S CUDA PROVIDER IS ABSENT, so it was not tested.")
def test_on_the_card():
    fast, plain = trt_builder.accelerate(unet(), profile=RANGED, backend="onnxruntime"), unet()
    for shape in ({}, {"seed": 5}, {"batch": 3, "width": 72, "height": 136}):
        assert relative_error(call(fast, **shape), call(plain, **shape)) < CALL_TOLERANCE
        assert_ran_on_plans(trt_builder.report(fast))
    for network in (fast, plain):
        network.mid_block.register_forward_hook(lambda layer, inputs, output: torch.neg(output))
    assert relative_error(call(fast), call(plain)) < CALL_TOLERANCE
    assert_ran_on_plans(trt_builder.report(fast))
