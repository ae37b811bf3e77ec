"""NVFP4, MXFP8, and ConvRot in 4 and 6 bits. Their products are comfy-kitchen's, as one operator in a plan."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.records import dtype_name
from ...cuda.operators import define
from .packed import Packed, as_bytes
from .plain import Settings, Shape

_DATA, _FIELD = "_qdata", "_param_"
_FAST_FP8 = "fp8_ops.Linear", "ForgeOperationsFP8.Linear"
_SCHEMA = (
    "packed_linear(Tensor x, Tensor[] weight, Tensor? bias, Tensor? input_scale, str recipe, bool rounds) -> Tensor"
)


class Kitchen(Packed):
    gains_when_widened = False
    code: Any = None

    def __init__(self, name: str, layout: str, *in_files: str) -> None:
        super().__init__(name)
        self.names, self._layout = in_files, layout

    @classmethod
    def adopt(cls, library: Any) -> None:
        """Take the host's library. Of two copies of the pack, the operator must be that of one which has it."""
        cls.code = library
        define(_SCHEMA, _product, _like_product)

    def unpack(self, weight: Any, inner: dict[str, Tensor]) -> dict[str, Tensor] | None:
        if not self._holds(weight) or not all(map(Tensor.is_contiguous, inner.values())):
            return None
        return {_suffix(name): as_bytes(tensor) for name, tensor in inner.items()}

    def recipe_of(self, weight: Any) -> Any:
        if not self._holds(weight):
            return None
        names, context = weight.__tensor_flatten__()
        tensors = [(name, dtype_name(getattr(weight, name).dtype), getattr(weight, name).shape) for name in names]
        fields = {name: value for name, value in context["non_tensor_fields"].items() if name != "orig_dtype"}
        return self._layout, tensors, fields

    def can_round_inputs(self, in_features: int, out_features: int) -> bool:
        return True

    def linear(
        self, x: Tensor, own: Mapping[str, Any], bias: Tensor | None, round_inputs: bool, settings: Settings
    ) -> Tensor:
        if (smoothing := own.get("pre_quant_scale")) is not None:
            x = x * smoothing.to(x.dtype)
        recipe = settings["recipe"]
        tensors = _tensors_in(own, recipe)
        rounds = round_inputs and x.dtype.itemsize == 2  # Inputs in float32 ask for the truth.
        return torch.ops.trt_builder.packed_linear(x, tensors, bias, own.get("input_scale"), recipe, rounds)

    def seeded(self, shape: Shape, own: Mapping[str, Any], settings: Settings, generator: Any) -> dict[str, Tensor]:
        recipe, device = settings["recipe"], generator.device
        tensors = _parsed(recipe)[1]
        like = _rebuilt(_tensors_in(own, recipe), recipe, torch.bfloat16)
        options = {key: x for key, x in like.layout_cls.requantize_kwargs(like).items() if not torch.is_tensor(x)}
        noise = torch.randn(shape, generator=generator, device=device, dtype=like.dtype).mul_(shape[1] ** -0.5)
        made = type(like).from_float(noise, self._layout, **options)
        made.__tensor_flatten__()  # It sets the attributes that are read next.
        inner = {name: getattr(made, name).to(getattr(torch, dtype)).contiguous() for name, dtype, _ in tensors}
        return {"weight" + _suffix(name): as_bytes(tensor) for name, tensor in inner.items()}

    def _holds(self, weight: Any) -> bool:
        return getattr(weight, "_layout_cls", None) == self._layout


def rounds_inputs(layer: Any) -> bool | None:
    """See `Host.rounds_inputs`, for the layers of ComfyUI and of Forge Neo."""
    if getattr(layer, "_full_precision_mm_config", False):
        return False
    scaled = getattr(layer, "layout_type", None) is not None and not layer._full_precision_mm
    return (scaled or type(layer).__qualname__ in _FAST_FP8) or None


def _suffix(name: str) -> str:
    return "" if name == _DATA else f"_{name.removeprefix(_FIELD)}"


_parsed = functools.lru_cache(256)(json.loads)


def _tensors_in(own: Mapping[str, Any], recipe: str) -> list[Tensor]:
    return [own["weight" + _suffix(name)] for name, _, _ in _parsed(recipe)[1]]


def _rebuilt(given: Sequence[Tensor], recipe: str, dtype: torch.dtype) -> Any:
    layout, tensors, fields = _parsed(recipe)
    pairs = zip(tensors, given, strict=True)
    inner = {name.removeprefix(_FIELD): x.view(getattr(torch, own)).view(shape) for (name, own, shape), x in pairs}
    data, facts = inner.pop(_DATA), fields | {"orig_dtype": dtype, "orig_shape": tuple(fields["orig_shape"])}
    code = Kitchen.code.tensor
    return code.QuantizedTensor(data, layout, code.get_layout_class(layout).Params(**facts, **inner))


def _product(x: Tensor, given: list[Tensor], bias: Any, input_scale: Any, recipe: str, round_inputs: bool) -> Tensor:
    weight, rows = _rebuilt(given, recipe, x.dtype), x.reshape(-1, x.shape[-1]).contiguous()
    if not round_inputs:
        weight = weight.dequantize()
    elif getattr(weight.layout_cls, "QUANTIZES_INPUT", True):  # The other layouts do that inside their product.
        rows = type(weight).from_float(rows, weight._layout_cls, scale=input_scale)
    return F.linear(rows, weight, bias).contiguous().view(*x.shape[:-1], -1)


def _like_product(x: Tensor, given: list[Tensor], bias: Any, input_scale: Any, recipe: str, rounds: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], _parsed(recipe)[2]["orig_shape"][0])
