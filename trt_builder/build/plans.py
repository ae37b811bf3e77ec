"""Making plans: export, build and first load, overlapped."""

import functools
import hashlib
import inspect
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from .. import backends
from ..backends import inductor, tensorrt_library
from ..backends.plan import InputRanges, Plan, shapes_of
from ..errors import BuildFailed, summary
from ..families.parts import WeightFree
from ..records import digest
from ..seeded import seeded_tensor
from ..store.manifest import Choice, PlanRecord
from .exporters import worker_count
from .site import Site
from .survey import EXPORT_CALL

GRAPH_VERSION = 1
"""Raise this when the same block would be exported or compiled differently."""


@dataclass(frozen=True)
class MadePlan:
    key: str
    data: bytes
    loaded: Plan
    version: str | None = None
    stored_cache: bytes | None = None

    def record(self, site: Site) -> PlanRecord:
        """Put its files in the workshop. Call this after it has run, when its cache is complete."""
        cache = self.stored_cache or self.loaded.cache()
        add = site.workshop.add
        return PlanRecord(self.key, add(self.data, ".plan"), add(cache, ".cache") if cache else None, self.version)


class Plans:
    def __init__(self, site: Site) -> None:
        self._site, self._backend = site, site.spec.environment.backend
        self._export_shapes = {(use.kind, use.part): use.shapes for use in site.survey.uses(EXPORT_CALL)}
        # Classic TensorRT times kernels as it builds, so its builds must not overlap.
        alone = self._backend == backends.TENSORRT and not tensorrt_library.is_rtx()
        self._threads = ThreadPoolExecutor(1 if alone else worker_count())
        self._store_plans = {plan.key for engine in site.store.engines() for plan in engine.plans}

    def on_backend(self, choice: Choice) -> "Future[MadePlan]":
        graph_id = self._graph_id(choice)
        shapes = self._export_shapes[choice.kind, choice.part]
        graph = self._site.exporters.graph(graph_id, choice.block, choice.part, shapes)
        ranges = InputRanges(choice.low, choice.usual, choice.high)
        inputs = [torch.empty(shape, device="meta") for shape in choice.usual]
        operands = self._site.family.part(choice.part).operands(self._site.network.get_submodule(choice.block), inputs)

        def make() -> MadePlan:
            device = self._site.device
            key = digest(graph_id, ranges, self._site.spec.environment)
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                build = backends.implementation(self._backend).build
                made = self._stored(self._backend, key) or self._load(
                    self._backend, key, build(graph.result(), ranges, device, self._site.workshop.folder)
                )
                made.loaded.kernel(shapes_of(operands))  # TensorRT-RTX compiles its kernels here.
                graph.result()
            return made

        return self._threads.submit(make)

    def with_inductor(self, choice: Choice) -> MadePlan:
        site = self._site
        key = digest(self._graph_id(choice), choice.usual, site.spec.environment.device, torch.__version__)
        if stored := self._stored(backends.INDUCTOR, key):
            return stored
        part, block = site.family.part(choice.part), site.seeded_block(choice.block)
        operands = part.operands(block, [seeded_tensor(shape, site.dtype, site.device) for shape in choice.usual])
        data = inductor.compile_part(WeightFree(part, block), operands, site.workshop.folder)
        return self._load(backends.INDUCTOR, key, data)

    def _stored(self, way: str, key: str) -> MadePlan | None:
        store = self._site.store
        record = store.intact_plan(key) if key in self._store_plans else None
        return record and self._load(way, key, store.read(record.plan), record.cache and store.read(record.cache))

    def _load(self, way: str, key: str, data: bytes, cache: bytes | None = None) -> MadePlan:
        loaded = backends.implementation(way).LoadedPlan(data, cache, self._site.device)
        return MadePlan(key, data, loaded, str(torch.__version__) if way == backends.INDUCTOR else None, cache)

    def _graph_id(self, choice: Choice) -> str:
        layers = self._site.family.layers(self._site.network.get_submodule(choice.block))
        sources = sorted({_source_checksum(type(layer)) for _, layer in layers})
        return digest(GRAPH_VERSION, choice.kind, choice.part, sources)


def finished(plan: "Future[MadePlan]", choice: Choice) -> MadePlan:
    try:
        return plan.result()
    except (BuildFailed, RuntimeError) as error:
        raise BuildFailed(f"No plan for {choice.part} of {choice.block}: {summary(error)}") from error


@functools.cache
def _source_checksum(kind: type) -> str:
    """A host that is updated may compute something else with the same classes."""
    return hashlib.sha256(Path(inspect.getfile(kind)).read_bytes()).hexdigest()
