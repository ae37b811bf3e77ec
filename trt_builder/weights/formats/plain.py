"""Weights that plans read as they are. Other formats override what differs."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.precisions import DEFAULT_PRECISION

Shape = tuple[int, ...]
Settings = dict[str, Any]
"""What a layer's product depends on, beside its tensors. "format" is given where its dtype does not tell that."""


class Format:
    dtypes: tuple[str, ...] = ("float16", "bfloat16", "float32", "int64", "int32", "bool")
    """Those that its weights are stored in."""
    names: tuple[str, ...] = ()
    """What checkpoints call it."""
    scales: tuple[str, ...] = ()
    """The names of the further tensors that a layer may have."""
    precision = DEFAULT_PRECISION
    """The one at which a layer's inputs are rounded to this format too."""
    gains_when_widened = True
    """Else a plan that multiplies in 16 bits is likely to be slower than the host."""
    exports = True
    """Whether an ONNX graph can decode it."""

    def __deepcopy__(self, memo: Any) -> "Format":
        return self

    def unpack(self, weight: Any, inner: dict[str, Tensor]) -> dict[str, Tensor] | None:
        """Return a tensor subclass's `inner` tensors by what follows its name, or None if it is of another format."""
        return None

    def settings_of(self, layer: Any, own: dict[str, Tensor]) -> Settings:
        """Return the settings of the host's own layer, whose plain tensors are `own`."""
        return {}

    def shapes(self, settings: Settings) -> dict[str, Shape]:
        """Return the shapes of a layer's tensors that are neither as in a 16-bit layer, nor a single scale."""
        return {}

    def seeded(self, shape: Shape, own: Mapping[str, Any], settings: Settings, generator: Any) -> dict[str, Tensor]:
        """Return random values for the tensors in `own` that plain noise does not suit. `shape` is the weight's."""
        return {}

    def can_round_inputs(self, in_features: int, out_features: int) -> bool:
        return False

    def linear(
        self, x: Tensor, own: Mapping[str, Any], bias: Tensor | None, round_inputs: bool, settings: Settings
    ) -> Tensor:
        """Return the product of a layer whose tensors are `own`."""
        return F.linear(x, own["weight"].to(x.dtype), bias)

    def as_operand(self, weight: Tensor) -> Tensor:
        """Return the weight as an exported graph takes it."""
        return weight

    def decode(self, operand: Tensor, stored: torch.dtype, dtype: torch.dtype) -> Tensor:
        """Undo `as_operand` inside that graph, for a model that computes in `dtype`."""
        return operand
