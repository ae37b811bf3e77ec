"""Laying the host's weights out as plans read them, and putting them back. Their values never change."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..cuda.torch_api import is_sole_owner

ALIGNMENT = 256
"""TensorRT asks this of every address."""


class Layout:
    def __init__(self) -> None:
        self._turned: set[nn.Module] = set()

    def arrange(self, layers: Iterable[nn.Module]) -> None:
        changes = []
        for layer, weight in _weights(layers):
            if not is_bindable(weight):
                changes.append((weight, wanted_layout(weight)))
                self._turned.add(layer)
        _lay_out(changes)

    def restore(self) -> None:
        """PyTorch picks its kernels by layout, so only this gives the host its former results."""
        turned = [weight for _, weight in _weights(self._turned) if not weight.is_contiguous()]
        # The host has registered pinned memory with the driver, so it must stay where it is.
        movable = [weight for weight in turned if not (torch.cuda.is_initialized() and weight.is_pinned())]
        _lay_out([(weight, torch.contiguous_format) for weight in movable])
        self._turned.clear()


def wanted_layout(weight: Tensor) -> torch.memory_format:
    return torch.channels_last if weight.ndim == 4 else torch.contiguous_format


def is_aligned(tensor: Tensor) -> bool:
    return not tensor.is_cuda or tensor.data_ptr() % ALIGNMENT == 0


def is_bindable(weight: Tensor) -> bool:
    return weight.is_contiguous(memory_format=wanted_layout(weight)) and is_aligned(weight)


def bindable(weight: Tensor) -> Tensor:
    return weight if is_bindable(weight) else weight.clone(memory_format=wanted_layout(weight))


def _weights(layers: Iterable[nn.Module]) -> list[tuple[nn.Module, Tensor]]:
    return [(layer, w) for layer in layers for w in layer._parameters.values() if type(w) is nn.Parameter]


def _lay_out(changes: list[tuple[Tensor, torch.memory_format]]) -> None:
    # The largest goes first, so that the allocator can give its memory to each of the others.
    for weight, layout in sorted(changes, key=lambda change: -change[0].nbytes):
        with torch.inference_mode(weight.is_inference()), torch.no_grad():
            # Moving each weight would leave gaps between the others, some 350 MB of them for SD 1.5.
            stay = is_aligned(weight) and is_sole_owner(weight)
            turned = weight.data.clone(memory_format=layout)
            weight.data = weight.data.as_strided(turned.shape, turned.stride()).copy_(turned) if stay else turned
            del turned
