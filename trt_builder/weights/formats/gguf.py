"""GGUF's blocks of values with their scales. ComfyUI-GGUF's own code unpacks them, and a plan fuses its steps."""

import functools
import json
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .packed import Packed, as_bytes
from .plain import Settings, Shape

# The IQ types look values up in a table that lies on the CPU.
TYPES = "Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K", "Q5_1", "Q5_0", "Q4_1", "Q4_0"
_CANDIDATES = 1 << 15


class Gguf(Packed):
    code: Any = None
    """That pack's `dequant` module. The host sets it."""

    def unpack(self, weight: Any, inner: dict[str, Tensor]) -> dict[str, Tensor] | None:
        if type(weight).__name__ != "GGMLTensor" or self.code is None:
            return None
        kind, plain = _type_of(weight), weight.as_subclass(Tensor)
        if kind in (None, "F16", "F32"):
            return {"": plain}
        if kind not in ("BF16", *TYPES) or not plain.is_contiguous():
            return None
        return {"": plain.view(torch.bfloat16).view(weight.shape) if kind == "BF16" else as_bytes(plain)}

    def recipe_of(self, weight: Any) -> Any:
        return (kind, weight.shape) if (kind := _type_of(weight)) in TYPES else None

    def linear(
        self, x: Tensor, own: Mapping[str, Any], bias: Tensor | None, round_inputs: bool, settings: Settings
    ) -> Tensor:
        kind, shape = json.loads(settings["recipe"])
        return F.linear(x, _values(self.code, own["weight"], kind, shape).to(x.dtype), bias)

    def seeded(self, shape: Shape, own: Mapping[str, Any], settings: Settings, generator: Any) -> dict[str, Tensor]:
        return {"weight": self.seeded_blocks(json.loads(settings["recipe"])[0], shape, generator).flatten()}

    def seeded_blocks(self, kind: str, shape: Shape, generator: Any) -> Tensor:
        """Return the bytes of a random matrix that keeps its input's scale. No Python package writes the K types."""
        blocks, length = _usual_blocks(self.code, kind, shape[1], generator.device)
        count = math.prod(shape) // length
        return blocks[torch.randint(len(blocks), (count,), generator=generator, device=generator.device)]


def _type_of(weight: Any) -> str | None:
    return getattr(getattr(weight, "tensor_type", None), "name", None)


def _values(code: Any, data: Tensor, kind: str, shape: Any) -> Tensor:
    with _ShiftsOnDevice():
        return code.dequantize(data, code.gguf.GGMLQuantizationType[kind], shape)


@functools.lru_cache(16)
def _usual_blocks(code: Any, kind: str, width: int, device: torch.device) -> tuple[Tensor, int]:
    """Return random blocks whose values suit a layer of that width, and the number of values in each."""
    length, size = code.gguf.GGML_QUANT_SIZES[code.gguf.GGMLQuantizationType[kind]]
    generator = torch.Generator(device).manual_seed(0)
    blocks = torch.randint(256, (_CANDIDATES, size), generator=generator, device=device, dtype=torch.uint8)
    gain = _values(code, blocks, kind, (-1, length)).float().norm(dim=1) * (width / length) ** 0.5
    return blocks[(gain > 0.5) & (gain < 1.5)], length


class _ShiftsOnDevice(TorchFunctionMode):
    """The pack uploads lists of shifts, which no CUDA graph can. As ranges, they are also free in a fused kernel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and len(given := args[0]) > 1:
            steps = range(given[0], given[-1] + 1, given[1] - given[0])
            if list(steps) == given:
                func, args = torch.arange, (steps.start, steps.stop, steps.step)
        return func(*args, **(kwargs or {}))
