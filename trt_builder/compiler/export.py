"""One part of one of the host's blocks as an ONNX graph, with its weights as inputs and its shapes left open."""

import functools
import math

import torch
from torch import Tensor, nn

from ..core.host import Architecture
from ..models import FAMILIES
from ..models.parts import WeightFree
from ..models.transformer.replica import is_fp8
from ..store.manifest import Shapes
from .trace import OPSET, Axes, trace

__all__ = ["OPSET", "export_part"]


def export_part(
    architecture: Architecture, block: nn.Module, part_name: str, shapes: Shapes, varying: Axes | None = None
) -> bytes:
    """`block` is on the meta device. No open axis has length 1 in `shapes`. By default all are open but the last."""
    part = FAMILIES[architecture.family].part(part_name)
    dtype = getattr(torch, architecture.dtype)
    dtypes = part.dtypes_of(len(shapes), dtype)
    inputs = [torch.empty(shape, dtype=own, device="meta") for shape, own in zip(shapes, dtypes, strict=True)]
    operands = tuple(_as_bound(operand.detach().contiguous()) for operand in part.operands(block, inputs))
    function = WeightFree(part, block, functools.partial(_decoded, dtype))
    varying = [range(len(shape) - 1) for shape in shapes] if varying is None else varying
    return trace(function, operands, varying).SerializeToString()


def _as_bound(operand: Tensor) -> Tensor:
    """TensorRT has FP8 only from the RTX 40 series on, and only one of its two forms. Every card takes bytes."""
    return operand.view(torch.uint8) if is_fp8(operand) else operand


def _decoded(dtype: torch.dtype, operand: Tensor, weight: Tensor) -> Tensor:
    """From the bytes of an FP8 `weight` to its values, in arithmetic that a backend fuses into one pass."""
    if not is_fp8(weight):
        return operand
    form, byte = torch.finfo(weight.dtype), operand.float()
    steps, least = 1 / form.eps, math.log2(form.smallest_normal * form.eps)
    sign = torch.floor(byte / 128)
    exponent = (torch.floor((byte - 128 * sign) / steps) - 1).clamp(min=0)
    return ((1 - 2 * sign) * (byte - 128 * sign - steps * exponent) * torch.pow(2.0, exponent + least)).to(dtype)
