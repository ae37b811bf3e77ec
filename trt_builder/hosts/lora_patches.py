"""Reading a weight's list of patches, which Forge Neo has in ComfyUI's form."""

from collections.abc import Sequence
from typing import Any

from ..weights.merging import Lora


def loras_in(patches: Sequence[Any], adapter: type, shape: Sequence[int]) -> list[Lora] | None:
    """Return what the patches add to a matrix, or None unless all are plain LoRAs of the host's class `adapter`."""
    found = []
    for strength, patch, kept, offset, change, *_ in patches:
        if type(patch) is not adapter or kept != 1 or change is not None or not isinstance(strength, int | float):
            return None
        (up, down, alpha, *extras), (axis, first, rows) = vars(patch)["weights"], offset or (0, 0, shape[0])
        fits = up.ndim == down.ndim == 2 and up.shape == (rows, len(down)) and down.shape[1] == shape[1]
        if axis or not (fits and len(down) and 0 <= first <= shape[0] - rows) or any(x is not None for x in extras):
            return None
        found.append(Lora(up, down, strength * (1.0 if alpha is None else float(alpha) / len(down)), first))
    return found or None
