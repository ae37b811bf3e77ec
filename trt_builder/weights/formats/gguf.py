"""GGUF's blocks of values with their scales. Each host's own code unpacks them, and a plan fuses its steps."""

import functools
import json
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...core.records import dtype_name
from .packed import Packed, as_bytes
from .plain import Settings, Shape

# The IQ types look values up in a table that lies on the CPU.
TYPES = "Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K", "Q5_1", "Q5_0", "Q4_1", "Q4_0"
_CANDIDATES = 1 << 15


class Gguf(Packed):
    """As ComfyUI-GGUF has it."""

    code: Any = None
    """The module that unpacks it. The host sets it."""
    weight_class = "GGMLTensor"

    def unpack(self, weight: Any, inner: dict[str, Tensor]) -> dict[str, Tensor] | None:
        if type(weight).__name__ != self.weight_class or self.code is None:
            return None
        kind, shape, plain = self._parts(weight)
        if kind in (None, "F16", "F32"):
            return {"": plain}
        if kind not in ("BF16", *TYPES) or not plain.is_contiguous():
            return None
        return {"": plain.view(torch.bfloat16).view(shape) if kind == "BF16" else as_bytes(plain)}

    def recipe_of(self, weight: Any) -> Any:
        if type(weight).__name__ != self.weight_class:
            return None
        kind, shape, _ = self._parts(weight)
        return (kind, shape) if kind in TYPES else None

    def linear(
        self, x: Tensor, own: Mapping[str, Any], bias: Tensor | None, round_inputs: bool, settings: Settings
    ) -> Tensor:
        with _ShiftsOnDevice():
            weight = self._values(own["weight"], *json.loads(settings["recipe"]))
        return F.linear(x, weight.to(x.dtype), bias)

    def seeded(self, shape: Shape, own: Mapping[str, Any], settings: Settings, generator: Any) -> dict[str, Tensor]:
        kind, _, *rest = json.loads(settings["recipe"])
        return {"weight": as_bytes(self._as_loaded(self.seeded_blocks(kind, shape, generator), kind, *rest))}

    def seeded_blocks(self, kind: str, shape: Shape, generator: Any) -> Tensor:
        """Return the bytes of a random matrix that keeps its input's scale. No Python package writes the K types."""
        blocks, length = _usual_blocks(self, kind, shape[1], generator.device)
        count = math.prod(shape) // length
        return blocks[torch.randint(len(blocks), (count,), generator=generator, device=generator.device)]

    def _parts(self, weight: Any) -> tuple[str | None, Shape, Tensor]:
        """Return the name of a weight's type, the shape of its values, and its data."""
        return getattr(getattr(weight, "tensor_type", None), "name", None), weight.shape, weight.as_subclass(Tensor)

    def _sizes(self, kind: str) -> tuple[int, int]:
        """Return the numbers of values and of bytes in a file's block."""
        return self.code.gguf.GGML_QUANT_SIZES[self.code.gguf.GGMLQuantizationType[kind]]

    def _as_loaded(self, blocks: Tensor, kind: str) -> Tensor:
        """Return a file's blocks as the host keeps them."""
        return blocks

    def _values(self, data: Tensor, kind: str, shape: Any) -> Tensor:
        return self.code.dequantize(data, self.code.gguf.GGMLQuantizationType[kind], shape)


class DiffusersGguf(Gguf):
    weight_class = "GGUFParameter"

    def _parts(self, weight: Any) -> tuple[str | None, Shape, Tensor]:
        return weight.quant_type.name, weight.quant_shape, weight.as_tensor()

    def _values(self, data: Tensor, kind: str, shape: Any) -> Tensor:
        unpack, (length, size) = self.code.dequantize_functions, self._sizes(kind)
        return unpack[self.code.gguf.GGMLQuantizationType[kind]](data.view(-1, size), length, size).reshape(shape)


class NeoGguf(Gguf):
    """As Forge Neo has it once it is loaded: some types' blocks are rearranged, with scales of another dtype."""

    weight_class = "ParameterGGUF"

    def recipe_of(self, weight: Any) -> Any:
        return (recipe := super().recipe_of(weight)) and (*recipe, dtype_name(weight.computation_dtype))

    def _parts(self, weight: Any) -> tuple[str | None, Shape, Tensor]:
        kind = weight.gguf_cls and (weight.gguf_cls.__name__ if weight.baked else "unloaded")
        return kind, weight.real_shape, weight.data

    def _as_loaded(self, blocks: Tensor, kind: str, dtype: str = "float16") -> Tensor:
        weight = SimpleNamespace(data=blocks, computation_dtype=getattr(torch, dtype))
        self.code.QUANTS_MAPPING[self.code.gguf.GGMLQuantizationType[kind]].bake_inner(weight)
        return weight.data

    def _values(self, data: Tensor, kind: str, shape: Any, dtype: str = "float16") -> Tensor:
        reader, (length, size) = self.code.QUANTS_MAPPING[self.code.gguf.GGMLQuantizationType[kind]], self._sizes(kind)
        blocks = data.view(torch.int8 if kind == "Q8_0" else torch.uint8).view(math.prod(shape) // length, -1)
        weight = SimpleNamespace(computation_dtype=getattr(torch, dtype))
        return reader.dequantize_blocks_pytorch(blocks, length, size, weight).view(shape)


@functools.lru_cache(16)
def _usual_blocks(form: Gguf, kind: str, width: int, device: torch.device) -> tuple[Tensor, int]:
    """Return random blocks whose values suit a layer of that width, and the number of values in each."""
    (length, size), generator = form._sizes(kind), torch.Generator(device).manual_seed(0)
    blocks = torch.randint(256, (_CANDIDATES, size), generator=generator, device=device, dtype=torch.uint8)
    values = form._values(form._as_loaded(blocks, kind), kind, (_CANDIDATES, length))
    gain = values.float().norm(dim=1) * (width / length) ** 0.5
    return blocks[(gain > 0.5) & (gain < 1.5)], length


class _ShiftsOnDevice(TorchFunctionMode):
    """That code uploads lists of shifts, which no CUDA graph can. As ranges, they are also free in a fused kernel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and len(given := args[0]) > 1:
            steps = range(given[0], given[-1] + 1, given[1] - given[0])
            if list(steps) == given:
                func, args = torch.arange, (steps.start, steps.stop, steps.step)
        return func(*args, **(kwargs or {}))
