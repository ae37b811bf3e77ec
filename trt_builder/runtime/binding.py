"""Which blocks of a live network can run on plans, with their weights where they lie."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..families.family import Family
from ..host import Host
from .patches import find_patch
from .watch import Watch

ALIGNMENT = 256
"""TensorRT asks this of every address."""


class Binding:
    """Valid until `watch` sees a change."""

    def __init__(self, network: nn.Module, family: Family, host: Host, device: torch.device, layout: "Layout") -> None:
        self.patch = find_patch(network, host.package)
        self.kinds: dict[nn.Module, str] = {}
        self.paths: dict[nn.Module, str] = {}
        self.left_out = 0
        """Blocks whose weights the host moves or casts at each use. They run in PyTorch."""
        self.capturable = False
        if self.patch is None:
            resident = {layer for layer in network.modules() if _is_resident(layer, host, device)}
            for path, block in family.find_blocks(network).items():
                if all(layer in resident for _, layer in family.layers(block)):
                    self.kinds[block], self.paths[block] = family.kind(block), path
                else:
                    self.left_out += 1
            self.capturable = resident.issuperset(network.modules())
            layout.arrange(resident)
        self.watch = Watch(network)


def _is_resident(layer: nn.Module, host: Host, device: torch.device) -> bool:
    weights = layer.parameters(recurse=False)
    return not host.altered(layer) and all(type(w) is nn.Parameter and w.device == device for w in weights)


class Layout:
    """Lays the host's weights out as plans read them, and puts them back. Their values never change."""

    def __init__(self) -> None:
        self._turned: set[nn.Module] = set()

    def arrange(self, layers: Iterable[nn.Module]) -> None:
        for layer in layers:
            for weight in layer.parameters(recurse=False):
                wanted = torch.channels_last if weight.ndim == 4 else torch.contiguous_format
                if not weight.is_contiguous(memory_format=wanted) or not is_aligned(weight):
                    _copy_as(weight, wanted)
                    self._turned.add(layer)

    def restore(self) -> None:
        """PyTorch picks its kernels by layout, so only this gives the host its former results to the last bit."""
        for layer in self._turned:
            for weight in layer.parameters(recurse=False):
                # The host has registered pinned memory with the driver, so it must stay where it is.
                if not weight.is_contiguous() and not (torch.cuda.is_initialized() and weight.is_pinned()):
                    _copy_as(weight, torch.contiguous_format)
        self._turned.clear()


def is_aligned(tensor: Tensor) -> bool:
    return not tensor.is_cuda or tensor.data_ptr() % ALIGNMENT == 0


def _copy_as(weight: Tensor, layout: torch.memory_format) -> None:
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        weight.data = weight.data.clone(memory_format=layout)
        if weight.is_cuda:  # Move it back into the gap that it left, or the gaps would add up to hundreds of MB.
            weight.data = weight.data.clone()
