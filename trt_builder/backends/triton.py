"""Our own Triton kernels. They need no plan, and take any shape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..graph.part import Part
from ..models.layers import attend
from ..store.manifest import Choice, Spec
from ..weights.formats import formats_in
from . import TRITON
from .tactic import Tactic
from .triton_library import is_installed

# The kernels count in 32 bits, and no part's result is more than four times its input.
_MAX_ELEMENTS = 1 << 29


def fits(inputs: Sequence[Tensor]) -> bool:
    return all(tensor.numel() < _MAX_ELEMENTS for tensor in inputs)


def few_keys(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    from ..kernels.attention import few_keys

    return few_keys.attend(q, k, v, heads) if len(q) == len(k) and fits([q]) else attend(q, k, v, heads)


def _toolkits() -> Any:
    from ..kernels import toolkit

    return toolkit


def _suits(spec: Spec, part: Part | None, choice: Choice, device: torch.device) -> bool:
    """Take each part that our kernels cover, and the attention to a UNet's short prompt."""
    ours = bool(part.fused) and not (formats_in(spec.architecture) and part.narrowed) if part else not spec.traced
    return ours and device.type == "cuda" and spec.architecture.dtype != "float32" and is_installed()


def _suits_fp8(spec: Spec, part: Part | None, choice: Choice, device: torch.device) -> bool:
    return spec.precision == "fp8" and not formats_in(spec.architecture) and bool(part and part.narrowed)


TACTICS = (
    Tactic(TRITON, _suits, toolkit=lambda copies, keep: _toolkits().Toolkit(), attend=few_keys),
    Tactic("fp8", _suits_fp8, toolkit=lambda copies, keep: _toolkits().Fp8Toolkit(copies, keep), precision="fp8"),
)
