"""PyTorch's own kernels, for a part as it is written."""

import torch

from ..graph.part import Part
from ..store.manifest import IN_PARTS, PYTORCH, Choice, Spec
from .attention.sdpa import first_that_accepts
from .tactic import Tactic


def _suits(spec: Spec, part: Part | None, choice: Choice, device: torch.device) -> bool:
    """Take any part. On a card, take no attention, which would only repeat an `sdpa` tactic."""
    return choice.tactic != IN_PARTS if part else device.type != "cuda"


TACTICS = (Tactic(PYTORCH, _suits, attend=first_that_accepts),)
