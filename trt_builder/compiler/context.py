"""What the build process works with: the host's network without weights, and seeded copies of its blocks."""

import copy
import functools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..backends.registry import TACTICS
from ..backends.tactic import Plan, Tactic
from ..core.errors import UnsupportedModel
from ..cuda.graphs import give_back_memory, own_stream
from ..graph.part import Part
from ..models import FAMILIES
from ..runtime.engine import Engine, load_plan
from ..store import Manifest, Store
from ..store.manifest import ATTENTION, Choice, PlanRecord, Trace
from ..store.staging import StagingDir
from ..weights.seeded import seed_weights
from .factory import factory_for
from .process.request import Request
from .shape_analysis import ShapeAnalysis
from .traces import BlockTraces

_SLACK_BYTES = 96 << 20


class BuildContext:
    def __init__(self, request: Request, store: Store, staging: StagingDir) -> None:
        self.spec, self.store, self.staging = request.spec, store, staging
        architecture = request.spec.architecture
        self.device, self.dtype = torch.device(request.device), getattr(torch, architecture.dtype)
        family: Any = FAMILIES[architecture.family]
        self.family = family
        source = factory_for(architecture.host, request.host_settings)
        self.host, self.network = source.host(), self.family.prepare(source.network(architecture), request.spec)
        forward = functools.partial(source.call, self.network, architecture)
        self.analysis: ShapeAnalysis | BlockTraces = (
            BlockTraces(self.network, family, self.host, forward)
            if family.traced
            else ShapeAnalysis(self.network, self.family, forward, source.can_share_halves(self.network))
        )
        if not self.analysis.kinds:
            raise UnsupportedModel(f"{architecture} has no block that an engine can run.")
        self._free_bytes = math.inf
        self._plans: dict[PlanRecord, Plan] = {}

    @property
    def traces(self) -> tuple[Trace, ...]:
        return tuple(self.analysis.traces) if isinstance(self.analysis, BlockTraces) else ()

    def part(self, choice: Choice) -> Part | None:
        """Return what a choice runs, or None for an attention."""
        return None if choice.part == ATTENTION else self.analysis.part_named(choice.part)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Enter this once the compilers have left the card, so that their memory and ours never add up."""
        with torch.no_grad(), own_stream(self.device):
            yield

    def plan(self, tactic: str, record: PlanRecord) -> Plan:
        """Load a plan from its files, just as the host will load it."""
        if record not in self._plans:
            self._plans[record] = load_plan(tactic, record, self.staging.read, self.device)
        return self._plans[record]

    def seeded_block(self, path: str, layout: torch.memory_format = torch.channels_last) -> nn.Module:
        """Return a block with weights, on the device, without the nested blocks that are kinds of their own."""
        block = self.network.get_submodule(path)
        lists = [child for child in block.children() if isinstance(child, nn.ModuleList) and not self.family.traced]
        nested = {id(items): nn.ModuleList() for items in lists if items and all(map(self.family.block, items))}
        seeded = seed_weights(copy.deepcopy(block, nested), self.device)
        return seeded._apply(lambda weight: weight.contiguous(memory_format=layout) if weight.ndim == 4 else weight)

    def manifest(self, choices: Sequence[Choice], graphs: Iterable[str], error: float) -> Manifest:
        engine = Manifest(self.spec, tuple(choices), tuple(sorted(set(graphs))), error, time.time(), traces=self.traces)
        if isinstance(self.analysis, BlockTraces):
            return engine
        lookup, copy_bytes = Engine(choices, self.plan), 0
        for use in self.analysis.uses(self.spec.call):
            choice = lookup.choice(use.kind, use.part, use.shapes)
            if choice and choice.tactic in TACTICS and TACTICS[choice.tactic].keeps_copies:
                copy_bytes += self.family.part(use.part).copy_bytes(self.network.get_submodule(use.block))
        return replace(engine, shares_halves=self.analysis.shares_halves(self.spec), copy_bytes=copy_bytes)

    def tactics_for(self, choice: Choice) -> list[Tactic]:
        part = self.part(choice)
        allowed = (x for x in TACTICS.values() if not (part and x.load) or part.takes_plans)
        return [x for x in allowed if x.suits(self.spec, part, choice, self.device)]

    def free_memory(self) -> None:
        """Give cached memory back, which is slow, once the card has filled by some amount."""
        if self.device.type == "cuda" and torch.cuda.mem_get_info(self.device)[0] < self._free_bytes - _SLACK_BYTES:
            self.leave_the_card()

    def leave_the_card(self) -> None:
        if self.device.type == "cuda":
            give_back_memory(self.device)
            self._free_bytes = torch.cuda.mem_get_info(self.device)[0]
