"""Our own Triton kernels. They need no plan, and take any shape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..models.family import Family
from ..models.parts import attend
from ..store.manifest import ATTENTION, Choice, Spec
from ..weights.formats import formats_in
from .tactic import Tactic
from .triton_library import is_installed

# The kernels count in 32 bits, and no part's result is more than four times its input.
_MAX_ELEMENTS = 1 << 29


def fits(inputs: Sequence[Tensor]) -> bool:
    return all(tensor.numel() < _MAX_ELEMENTS for tensor in inputs)


def few_keys(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    from ..kernels import attention

    return attention.attend(q, k, v, heads) if len(q) == len(k) and fits([q]) else attend(q, k, v, heads)


def _toolkits() -> Any:
    from ..kernels import toolkit

    return toolkit


def _suits(spec: Spec, family: Family, choice: Choice, device: torch.device) -> bool:
    ours = not family.block_by_block if choice.part == ATTENTION else family.part(choice.part).fused is not None
    ours &= choice.part == ATTENTION or not (formats_in(spec.architecture) and family.part(choice.part).narrowed)
    return ours and device.type == "cuda" and spec.architecture.dtype != "float32" and is_installed()


def _suits_fp8(spec: Spec, family: Family, choice: Choice, device: torch.device) -> bool:
    """It keeps copies of the weights, which a family that binds them anew at each block has no place for."""
    narrowed = choice.part != ATTENTION and family.part(choice.part).narrowed
    return spec.precision == "fp8" and not (family.block_by_block or formats_in(spec.architecture)) and bool(narrowed)


TACTICS = (
    Tactic("triton", _suits, toolkit=lambda copies, keep: _toolkits().Toolkit(), attend=few_keys),
    Tactic("fp8", _suits_fp8, toolkit=lambda copies, keep: _toolkits().Fp8Toolkit(copies, keep), precision="fp8"),
)
