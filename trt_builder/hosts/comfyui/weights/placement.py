"""The order of a model's layers in its address range, whose end is what a small card does not hold.

ComfyUI orders them by size and name. Some blocks then lie on the card and others wait for the bus, in turns.
"""

import itertools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from ....core.overrides import replaced
from ..private_api import PLACEMENT, missing

_TIERS = 4
"""Each costs a block one more fault in each call."""
_GOLDEN = (5**0.5 - 1) / 2
_SIZE, _LAYER = -4, -2
"""Places in an entry of the host's list."""


def spread_evenly(patcher: Any, blocks: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Meanwhile, a first load places layers so that all blocks lack about the same share, on a card of any size."""
    if not (blocks and patcher.is_dynamic()) or missing(PLACEMENT) or patcher.model.dynamic_vbars:
        return nullcontext()

    def load_list(*args: Any, **kwargs: Any) -> list[tuple[Any, ...]]:
        entries = own(*args, **kwargs)
        ranks = _ranks(blocks, {entry[_LAYER]: entry[_SIZE] for entry in entries})
        return [(ranks.get(entry[_LAYER], ()), *entry) for entry in entries]

    own = patcher._load_list
    return replaced(patcher, _load_list=load_list)


def _ranks(blocks: Sequence[nn.Module], sizes: dict[nn.Module, int]) -> dict[nn.Module, tuple[int, float]]:
    """Each block's largest layers come last, and within a tier, neighbouring blocks lie far apart."""
    ranks = {}
    for at, block in enumerate(blocks):
        layers = sorted((x for x in block.modules() if sizes.get(x)), key=sizes.__getitem__, reverse=True)
        totals = list(itertools.accumulate(map(sizes.__getitem__, layers)))
        for layer, total in zip(layers, totals, strict=True):
            ranks[layer] = -math.ceil(_TIERS * total / totals[-1]), at * _GOLDEN % 1
    return ranks
