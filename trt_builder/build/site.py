"""What the build process works with: the host's network without weights, and seeded copies of its blocks."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..errors import UnsupportedModel
from ..families import FAMILIES
from ..hosts import blueprint
from ..runtime.graphs import own_stream
from ..seeded import seed_weights
from ..store import Store
from ..store.workshop import Workshop
from .exporters import Exporters
from .request import Request
from .survey import Survey


class Site:
    def __init__(self, request: Request, store: Store, workshop: Workshop, exporters: Exporters) -> None:
        self.spec, self.store, self.workshop, self.exporters = request.spec, store, workshop, exporters
        architecture = request.spec.architecture
        self.device, self.dtype = torch.device(request.device), getattr(torch, architecture.dtype)
        self.family = FAMILIES[architecture.family]
        plans = blueprint(architecture.host, request.host_settings)
        self.host, self.network = plans.host(), plans.network(architecture)
        self.survey = Survey(self.network, self.family, lambda call: plans.call(self.network, architecture, call))
        if not self.survey.kinds:
            raise UnsupportedModel(f"{architecture} has no block that an engine can run.")

    @classmethod
    @contextmanager
    def open(cls, request: Request, store: Store, workshop: Workshop, exporters: Exporters) -> Iterator["Site"]:
        site = cls(request, store, workshop, exporters)
        with torch.no_grad(), own_stream(site.device):
            yield site

    def seeded_block(self, path: str, layout: torch.memory_format = torch.channels_last) -> nn.Module:
        """A block with weights, on the device. The blocks nested in it are left out: they are kinds of their own."""
        block = self.network.get_submodule(path)
        lists = [child for child in block.children() if isinstance(child, nn.ModuleList)]
        nested = {id(items): nn.ModuleList() for items in lists if all(map(self.family.block, items))}
        return seed_weights(copy.deepcopy(block, nested), self.device).to(memory_format=layout)  # type: ignore[call-overload]

    def free_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
