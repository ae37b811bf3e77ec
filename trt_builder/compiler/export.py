"""One part of one of the host's blocks as an ONNX graph, with its weights as inputs and its shapes left open."""

import torch
from torch import nn

from ..core.host import Architecture
from ..graph.part import Part, WeightFree
from ..store.manifest import Shapes
from ..weights.formats import format_of, operand_of
from .onnx_export import Axes, trace


def export_part(
    architecture: Architecture, block: nn.Module, part: Part, shapes: Shapes, varying: Axes | None = None
) -> bytes:
    """Export a part of a meta block. No open axis has length 1 in `shapes`. By default all but the last are open."""
    dtype = getattr(torch, architecture.dtype)
    dtypes = part.dtypes_of(len(shapes), dtype)
    inputs = [torch.empty(shape, dtype=own, device="meta") for shape, own in zip(shapes, dtypes, strict=True)]
    operands = tuple(operand_of(operand.detach()) for operand in part.operands(block, inputs))
    function = WeightFree(part, block, lambda operand, own: format_of(own.dtype).decode(operand, own.dtype, dtype))
    varying = [range(len(shape) - 1) for shape in shapes] if varying is None else varying
    return trace(function, operands, varying).SerializeToString()
