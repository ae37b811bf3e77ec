"""A block's weights as the host stores them, and a replica of the block that computes with them as they are."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.errors import NotCovered
from ...cuda.torch_api import scaled_mm

FP8_DTYPES = ("float8_e4m3fn", "float8_e5m2")

# The last two are their names in ComfyUI 0.3.
_SCALES = ("weight_scale", "input_scale", "scale_weight", "scale_input")
_FP8_MAX = 448.0
# cuBLAS multiplies in FP8 only matrices whose sides are multiples of this.
_FP8_SIDE = 16


@dataclass(frozen=True)
class Storage:
    """How a block differs from one whose weights all have the dtype that it computes in."""

    dtypes: dict[str, str]
    """Of the weights that have another, and of all scales."""
    fp8_inputs: dict[str, bool]
    """For some layers in FP8: true if the host rounds their inputs to FP8 too, false if the checkpoint forbids that."""

    @classmethod
    def of(
        cls, block: nn.Module, dtype: str, fp8_inputs: Callable[[Any], bool | None], later: dict[str, str] | None = None
    ) -> "Storage":
        """`later` has the dtypes of weights that the host has yet to convert."""
        dtypes = {name: str(weight.dtype).removeprefix("torch.") for name, weight in stored_weights(block).items()}
        dtypes |= later or {}
        narrow = [path for path, _ in block.named_modules() if dtypes.get(f"{path}.weight") in FP8_DTYPES]
        settled = {path: said for path in narrow if (said := fp8_inputs(block.get_submodule(path))) is not None}
        return cls({name: own for name, own in dtypes.items() if own != dtype or name.endswith(_SCALES)}, settled)


class StoredLinear(nn.Module):
    """Its weight may be in FP8, with a scale. No wider copy of that outlives a call."""

    def __init__(self, in_features: int, out_features: int, fp8_inputs: bool) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.fp8_inputs = fp8_inputs and not (in_features % _FP8_SIDE or out_features % _FP8_SIDE)

    def forward(self, x: Tensor) -> Tensor:
        own: dict[str, Any] = self._parameters
        weight, scale, bias = own["weight"], own.get("weight_scale", own.get("scale_weight")), own.get("bias")
        bias = None if bias is None else bias.to(x.dtype)
        # Only products over many tokens gain. Inputs in float32 ask for the truth.
        if self.fp8_inputs and is_fp8(weight) and x.ndim > 2 and x.dtype.itemsize == 2:
            return _product_in_fp8(x, own.get("input_scale", own.get("scale_input")), weight, scale, bias)
        return F.linear(x, weight.to(x.dtype) if scale is None else weight.to(x.dtype) * scale.to(x.dtype), bias)


def is_fp8(weight: Tensor) -> bool:
    return weight.dtype.itemsize == 1 and weight.dtype.is_floating_point


def stored_weights(block: nn.Module) -> dict[str, Tensor]:
    return stored_in(block.named_modules())


def stored_in(layers: Iterable[tuple[str, nn.Module]]) -> dict[str, Tensor]:
    """Their parameters and buffers. A quantised weight counts as two: its bytes and its scale."""
    weights = {}
    for path, layer in layers:
        for name, weight in (*layer._parameters.items(), *layer._buffers.items()):
            if weight is not None:
                weights.update(unpacked(f"{path}.{name}".lstrip("."), weight))
    return weights


def unpacked(name: str, weight: Any) -> dict[str, Tensor]:
    if type(weight) in (Tensor, nn.Parameter):
        return {name: weight}
    inner = [getattr(weight, each) for each in getattr(weight, "__tensor_flatten__", lambda: [()])()[0]]
    if len(inner) != 2 or not is_fp8(inner[0]) or inner[0].shape != weight.shape or inner[1].numel() != 1:
        raise NotCovered(f"{name} is stored as a {type(weight).__name__} that plans cannot read")
    return {name: inner[0], f"{name}_scale": inner[1]}


def replica_of(block: nn.Module, storage: Storage, dtype: str, fp8: bool) -> nn.Module:
    """A copy with its weights on the meta device. It is the same in the host and in the build process.

    With `fp8`, every layer that can rounds its inputs to FP8.
    """

    def copied(layer: Any, prefix: str) -> nn.Module:
        shapes = {name: w.shape for name, w in (*layer._parameters.items(), *layer._buffers.items()) if w is not None}
        if type(layer).__name__ in ("Linear", StoredLinear.__name__):
            narrow = storage.dtypes.get(f"{prefix}weight") in FP8_DTYPES and storage.fp8_inputs.get(prefix[:-1], fp8)
            replica: Any = StoredLinear(layer.in_features, layer.out_features, narrow)
            replica._parameters["bias"] = None
            shapes |= {name: (1,) for name in _SCALES if prefix + name in storage.dtypes}
        else:
            replica = copy.copy(layer)
            replica._parameters, replica._buffers = dict.fromkeys([*layer._parameters, *layer._buffers]), {}
            replica._forward_hooks, replica._forward_pre_hooks = (
                type(layer._forward_hooks)(),
                type(layer._forward_hooks)(),
            )
            replica._modules = {n: None if x is None else copied(x, f"{prefix}{n}.") for n, x in layer._modules.items()}
        for name, shape in shapes.items():
            empty = torch.empty(shape, dtype=getattr(torch, storage.dtypes.get(prefix + name, dtype)), device="meta")
            replica._parameters[name] = nn.Parameter(empty, requires_grad=False)
        return replica

    return copied(block, "")


def _product_in_fp8(x: Tensor, x_scale: Any, weight: Tensor, scale: Any, bias: Tensor | None) -> Tensor:
    one = x.new_ones((), dtype=torch.float32)
    x_scale, scale = (one if each is None else each.float().reshape(()) for each in (x_scale, scale))
    narrow = (x.flatten(0, -2).float() / x_scale).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
    product = scaled_mm(narrow, weight.T, x_scale, scale, bias=bias, out_dtype=x.dtype)
    return product.unflatten(0, x.shape[:-1])
