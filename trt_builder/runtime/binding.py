"""Which blocks of a live network can run on plans, with their weights where they lie."""

import torch
from torch import nn

from ..families.family import Family
from ..host import Host
from .layout import Layout
from .patches import find_patch
from .watch import Watch


class Binding:
    """Valid until `watch` sees a change."""

    def __init__(self, network: nn.Module, family: Family, host: Host, device: torch.device, layout: Layout) -> None:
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
