"""comfy-kitchen's INT8 attention, at precision `int8`."""

import torch
from torch import Tensor

from ...graph.part import Part
from ...store.manifest import Choice, Spec
from ...weights.formats import INT8, Kitchen
from ..tactic import Tactic


def _suits(spec: Spec, part: Part | None, choice: Choice, device: torch.device) -> bool:
    return part is None and spec.precision == INT8.precision and hasattr(Kitchen.code, "int8_attention")


def _attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    size = q.shape[-1] // heads
    split = (x.unflatten(-1, (-1, size)).transpose(1, 2) for x in (q, k, v))
    return Kitchen.code.int8_attention(*split).transpose(1, 2).flatten(2)


TACTICS = (Tactic("int8_attention", _suits, attend=_attend, precision=INT8.precision),)
