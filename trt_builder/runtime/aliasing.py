"""Handing over a block's results as the host's own block does, which may be by writing into its inputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.errors import NotCovered
from ..core.tree_spec import flatten, unflatten
from ..models.parts import Tensors


@dataclass(frozen=True)
class OutputAliasing:
    """How the host's block hands over its results."""

    tree_spec: Any
    written: dict[int, int]
    """For each input that it writes into, the result that it leaves there."""
    returned: dict[int, int]
    """For each result that is one of its inputs, that input."""


def aliasing_of(result: Any, inputs: list[Tensor], before: list[Tensor]) -> OutputAliasing:
    tree, results = flatten(result)
    written = {}
    for at, (tensor, old) in enumerate(zip(inputs, before, strict=True)):
        if not torch.equal(tensor, old):
            same = [index for index, each in enumerate(results) if each is tensor or torch.equal(each, tensor)]
            if not same:
                raise NotCovered("they leave something in their inputs that they do not return")
            written[at] = same[0]
    returned = {index: at for index, each in enumerate(results) for at, tensor in enumerate(inputs) if each is tensor}
    return OutputAliasing(tree, written | {at: index for index, at in returned.items()}, returned)


def apply_aliasing(aliasing: OutputAliasing, ours: Tensors, inputs: list[Tensor]) -> Any:
    """A step cache that keeps a block's input sees in it what it would see without us. `ours` may be reused after."""
    results = [
        inputs[aliasing.returned[index]] if index in aliasing.returned else each.clone()
        for index, each in enumerate(ours)
    ]
    for at, index in aliasing.written.items():  # Last, so that a failure leaves the inputs for the host's block.
        inputs[at].copy_(ours[index])
    return unflatten(aliasing.tree_spec, results)
