"""One part of one of the host's blocks as an ONNX graph, with its weights as inputs and its shapes left open."""

import torch
import torch.onnx
from onnxscript import ir
from torch import nn

from ..backends.plan import operand_name
from ..families import FAMILIES
from ..families.parts import WeightFree
from ..host import Architecture
from ..store.manifest import Shapes

# Opset 23's Attention is no faster, and TensorRT cannot build it in float32 or at some head sizes.
OPSET = 20


def export_part(architecture: Architecture, block: nn.Module, part_name: str, shapes: Shapes) -> bytes:
    """`block` is on the meta device. `shapes` are of a call in which no axis has length 1."""
    part = FAMILIES[architecture.family].part(part_name)
    dtype = getattr(torch, architecture.dtype)
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    operands = tuple(operand.detach().contiguous() for operand in part.operands(block, inputs))
    varying = [dict.fromkeys(range(len(shape) - 1), torch.export.Dim.DYNAMIC) for shape in shapes]
    fixed = [None] * (len(operands) - len(inputs))
    with torch.no_grad():
        exported = torch.export.export(
            WeightFree(part, block).eval(), operands, dynamic_shapes=((*varying, *fixed),), strict=False
        )
        program = torch.onnx.export(exported, dynamo=True, opset_version=OPSET, verbose=False)
    assert program is not None
    graph = program.model.graph
    for index, value in enumerate(graph.inputs):
        value.name = operand_name(index)
    for index, value in enumerate(graph.outputs):
        value.name = f"result{index}"
    for node in graph:
        node.metadata_props.clear()  # Stack traces, with the user's paths in them.
    return ir.to_proto(program.model).SerializeToString()
