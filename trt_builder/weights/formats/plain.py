"""Weights that plans read as they are. Other formats override what differs."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.precisions import DEFAULT_PRECISION

Settings = dict[str, int]
"""What a layer's product depends on, beside its tensors. "scales" is their number, if not 1."""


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

    def unpack(self, weight: Any, inner: list[Tensor]) -> dict[str, Tensor] | None:
        """The `inner` tensors of a tensor subclass, by what follows its name. None if it is of another format."""
        return None

    def settings_of(self, weight: Any) -> Settings:
        """From the host's own weight."""
        return {}

    def can_round_inputs(self, in_features: int, out_features: int) -> bool:
        return False

    def linear(
        self, x: Tensor, own: Mapping[str, Any], bias: Tensor | None, round_inputs: bool, settings: Settings
    ) -> Tensor:
        """The product of a layer whose tensors are `own`."""
        return F.linear(x, own["weight"].to(x.dtype), bias)

    def as_operand(self, weight: Tensor) -> Tensor:
        """The weight as an exported graph takes it."""
        return weight

    def decode(self, operand: Tensor, stored: torch.dtype, dtype: torch.dtype) -> Tensor:
        """Undoes `as_operand` inside that graph, for a model that computes in `dtype`."""
        return operand
