"""Laying the host's weights out as plans read them, and putting them back. Their values never change."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

ALIGNMENT = 256
"""TensorRT asks this of every address."""


class Layout:
    def __init__(self) -> None:
        self._turned: set[nn.Module] = set()

    def arrange(self, layers: Iterable[nn.Module]) -> None:
        for layer in layers:
            for weight in (weight for weight in layer._parameters.values() if weight is not None):
                wanted = torch.channels_last if weight.ndim == 4 else torch.contiguous_format
                if not weight.is_contiguous(memory_format=wanted) or not is_aligned(weight):
                    _lay_out(weight, wanted)
                    self._turned.add(layer)

    def restore(self) -> None:
        """PyTorch picks its kernels by layout, so only this gives the host its former results."""
        for layer in self._turned:
            for weight in layer.parameters(recurse=False):
                # The host has registered pinned memory with the driver, so it must stay where it is.
                if not weight.is_contiguous() and not (torch.cuda.is_initialized() and weight.is_pinned()):
                    _lay_out(weight, torch.contiguous_format)
        self._turned.clear()


def is_aligned(tensor: Tensor) -> bool:
    return not tensor.is_cuda or tensor.data_ptr() % ALIGNMENT == 0


def _lay_out(weight: Tensor, layout: torch.memory_format) -> None:
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        # Moving each weight would leave gaps between the others, some 350 MB of them for SD 1.5.
        stay = is_aligned(weight) and _is_sole_owner(weight)
        turned = weight.data.clone(memory_format=layout)
        weight.data = weight.data.as_strided(turned.shape, turned.stride()).copy_(turned) if stay else turned


def _is_sole_owner(weight: Tensor) -> bool:
    """False if any other tensor, such as one of a state dict, or a mapped file, shares its memory."""
    storage, use_count = weight.untyped_storage(), getattr(torch._C, "_storage_Use_Count", None)
    if use_count is None or not storage.resizable() or storage.nbytes() != weight.nbytes:
        return False
    return use_count(storage._cdata) <= 2  # The weight, and `storage` here.
