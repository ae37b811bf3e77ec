"""Complex numbers in a trace, as pairs of real ones. Neither Inductor nor TensorRT computes with the other kind."""

from typing import Any

import torch
from torch import Tensor


class Pairs:
    """Stands in for a complex tensor, in as much as a rotation asks of it."""

    def __init__(self, pairs: Tensor) -> None:
        self.pairs = pairs

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].pairs if func is torch.view_as_real else NotImplemented

    def unsqueeze(self, axis: int) -> "Pairs":
        return Pairs(self.pairs.unsqueeze(axis - (axis < 0)))

    def __mul__(self, other: "Pairs") -> "Pairs":
        """Multiply in one expression over both halves, which fuses where a `stack` would not."""
        real, imaginary = other.pairs[..., :1], other.pairs[..., 1:]
        signs = 2 * torch.arange(2, device=real.device) - 1
        return Pairs(self.pairs * real + self.pairs.flip(-1) * (imaginary * signs))
