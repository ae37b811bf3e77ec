"""Which blocks of a live network can run on plans, with their weights where they lie."""

import torch
from torch import nn

from ..core.host import Host
from ..models.family import Family
from ..weights.layout import Layout
from .guards.patches import find_patches
from .guards.watch import Watch
from .streaming import is_worth_streaming

OFFLOADED = "the host moves or patches their weights at each use"


class Binding:
    """Valid until `watch` sees a change."""

    def __init__(self, network: nn.Module, family: Family, host: Host, device: torch.device, layout: Layout) -> None:
        patches = find_patches(network, host.package)
        self.patch = next(iter(patches.values()), None)
        offloaded = {layer for layer in network.modules() if not _is_resident(layer, host, device)}
        self.capturable = not offloaded and not patches
        self.kinds: dict[nn.Module, str] = {}
        self.streamed: dict[nn.Module, list[nn.Module]] = {}
        """For some of those blocks, the layers to fetch at each use."""
        self.left_out: list[str] = []
        """For each block that runs in PyTorch, why."""
        bound: list[nn.Module] = []
        for block in family.find_blocks(network).values():
            named = list(family.layers(block))
            layers = [layer for _, layer in named]
            absent = [layer for layer in layers if layer in offloaded]
            if patch := next(filter(None, map(patches.get, layers)), None):
                self.left_out.append(patch)
            elif absent and not (host.fetch and all(map(host.altered, absent)) and is_worth_streaming(absent, layers)):
                self.left_out.append(OFFLOADED)
            else:
                self.kinds[block] = family.kind(block, named)
                self.streamed |= {block: absent} if absent else {}
                bound += [layer for layer in layers if layer not in offloaded]
        layout.arrange(bound)
        self.watch = Watch(network)


def _is_resident(layer: nn.Module, host: Host, device: torch.device) -> bool:
    weights = [weight for weight in layer._parameters.values() if weight is not None]
    return not weights or (
        not host.altered(layer) and all(type(w) is nn.Parameter and w.device == device for w in weights)
    )
