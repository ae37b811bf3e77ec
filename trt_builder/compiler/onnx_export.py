"""A function of tensors as an ONNX graph, by whichever exporter this PyTorch has."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import onnx
import torch
import torch.nn.functional as F
import torch.onnx
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..backends.tactic import operand_name
from ..cuda.torch_api import VERSION, keep_onnx_translations, without_torchscript_tracer

# Opset 23's Attention is no faster, and TensorRT cannot build it in float32 or at some head sizes.
OPSET = 20
# Before PyTorch 2.8, only the TorchScript tracer copes with open shapes. It ends at this opset.
TORCHSCRIPT_OPSET = 17
USES_TORCHSCRIPT = VERSION < (2, 8)

Axes = Sequence[Sequence[int]]


def trace(function: nn.Module, operands: tuple[Tensor, ...], varying: Axes) -> onnx.ModelProto:
    """Export a function. `varying` has the open axes of the first operands, none of length 1."""
    with torch.no_grad():
        model = (_with_torchscript if USES_TORCHSCRIPT else _with_dynamo)(function.eval(), operands, varying)
    for node in model.graph.node:  # Stack traces, with the user's paths in them.
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    return model


def result_name(index: int) -> str:
    return f"result{index}"


def _with_dynamo(function: nn.Module, operands: tuple[Tensor, ...], varying: Axes) -> onnx.ModelProto:
    from onnxscript import ir

    keep_onnx_translations()
    axes = [dict.fromkeys(some, torch.export.Dim.DYNAMIC) or None for some in varying]
    fixed = [None] * (len(operands) - len(varying))
    exported = torch.export.export(function, operands, dynamic_shapes=((*axes, *fixed),), strict=False)
    program = torch.onnx.export(exported, dynamo=True, opset_version=OPSET, verbose=False)
    assert program is not None
    for index, value in enumerate(program.model.graph.inputs):
        value.name = operand_name(index)
    for index, value in enumerate(program.model.graph.outputs):
        value.name = result_name(index)
    return ir.to_proto(program.model)


def _with_torchscript(function: nn.Module, operands: tuple[Tensor, ...], varying: Axes) -> onnx.ModelProto:
    names, file = list(map(operand_name, range(len(operands)))), io.BytesIO()
    axes = {names[at]: {axis: f"axis{at}_{axis}" for axis in some} for at, some in enumerate(varying)}
    results = list(map(result_name, range(len(function(*operands)))))
    with warnings.catch_warnings(), _TorchScriptRepairs():
        warnings.simplefilter("ignore")  # The tracer warns of each assertion about a shape.
        torch.onnx.utils.export(
            function,
            operands,
            file,  # type: ignore[arg-type]
            input_names=names,
            output_names=results,
            dynamic_axes=axes,
            opset_version=TORCHSCRIPT_OPSET,
            do_constant_folding=False,
            autograd_inlining=False,
        )
    return onnx.load_model_from_string(file.getvalue())


class _TorchScriptRepairs(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d:  # On the meta device, the tracer takes it for an empty tensor.
            return _Convolution.apply(*args)
        if func is F.scaled_dot_product_attention and not kwargs:  # Its own translation mixes float32 into float16.
            q, k, v = args
            return torch.softmax((q * int(q.shape[-1]) ** -0.5) @ k.transpose(2, 3), 3) @ v
        return func(*args, **(kwargs or {}))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        # Under the tracer sizes are tensors, which the shape rule of later releases refuses.
        with without_torchscript_tracer():
            return torch.conv2d(*arguments)

    @staticmethod
    def symbolic(graph: Any, x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
        stride, padding, dilation, groups = settings
        inputs = (x, weight) if bias is None else (x, weight, bias)
        return graph.op("Conv", *inputs, strides_i=stride, pads_i=2 * padding, dilations_i=dilation, group_i=groups)
