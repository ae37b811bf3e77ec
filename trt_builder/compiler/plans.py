"""Getting plans into the workshop: from the store where it has them, and else from the workers."""

import functools
import hashlib
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

import torch

from .. import backends
from ..backends import fused
from ..backends.plan import InputRanges
from ..core.records import digest
from ..store.files import write_atomically
from ..store.manifest import ATTENTION, IN_PARTS, Choice, PlanRecord
from . import tasks
from .context import Site
from .workers import Workers

GRAPH_VERSION = 1
"""Raise this when the same block would be exported or compiled differently."""

Result = PlanRecord | BaseException | None
"""A plan, or why there is none. None for our own kernels, which Triton keeps in its cache."""


class Plans:
    def __init__(self, site: Site, exporters: Workers, compilers: Workers, reuse: bool = True) -> None:
        self._site, self._exporters, self._compilers = site, exporters, compilers
        self._reuse = reuse
        self._exports: dict[str, Future[None]] = {}

    @property
    def graphs(self) -> tuple[str, ...]:
        return tuple(sorted(name for name in self._exports if self._graph_path(name).exists()))

    def make(self, wanted: Sequence[tuple[Choice, str]], progress: Callable[[float], None]) -> list[Result]:
        """One result for each choice and way. The workers are gone when this returns."""
        for choice, way in wanted:
            progress(0.0)  # Without workers, each export takes its time here.
            if way not in (backends.INDUCTOR, *fused.WAYS):
                self._export(choice)
        try:
            orders = []
            for index, (choice, way) in enumerate(wanted):
                progress(0.5 * index / len(wanted))
                orders.append(self._order(choice, way))
            self._exporters.stop()
            results: list[Result] = []
            for index, order in enumerate(orders):
                progress(0.5 + 0.5 * index / len(wanted))
                results.append(order.exception() or order.result())
            return results
        finally:
            self._compilers.stop()

    def _order(self, choice: Choice, way: str) -> Future:
        if way in fused.WAYS:
            return self._compilers.submit(tasks.compile_kernels, choice, way)
        return self._with_inductor(choice) if way == backends.INDUCTOR else self._on_backend(choice)

    def _export(self, choice: Choice) -> None:
        name = self._graph_id(choice)
        if name in self._exports:
            return
        if self._reuse and (stored := self._site.store.read_graph(name)):
            write_atomically(self._graph_path(name), stored)
            self._exports[name] = _done(None)
        else:
            traced = self._site.survey.to_trace(choice, self._site.spec)
            self._exports[name] = self._exporters.submit(tasks.export, self._graph_path(name), choice, *traced)

    def _on_backend(self, choice: Choice) -> Future:
        site, name = self._site, self._graph_id(choice)
        if self._exports[name].exception():
            return self._exports[name]
        ranges = InputRanges(choice.low, choice.usual, choice.high)
        key = digest(name, ranges, site.spec.environment)
        operands = site.family.part(choice.part).operand_shapes(site.network.get_submodule(choice.block), choice.usual)
        arguments = site.workshop, key, self._graph_path(name), ranges, operands
        return self._stored(key) or self._compilers.submit(tasks.build_plan, *arguments)

    def _with_inductor(self, choice: Choice) -> Future:
        site = self._site
        key = digest(self._graph_id(choice), choice.usual, site.spec.environment.device, torch.__version__)
        return self._stored(key) or self._compilers.submit(tasks.compile_with_inductor, site.workshop, key, choice)

    def _stored(self, key: str) -> Future | None:
        record = self._site.store.lend_plan(key, self._site.workshop) if self._reuse else None
        return _done(record) if record else None

    def _graph_id(self, choice: Choice) -> str:
        layers = self._site.family.layers(self._site.network.get_submodule(choice.block))
        sources = sorted({_source_checksum(inspect.getfile(type(layer))) for _, layer in layers})
        if not self._site.family.block_by_block:
            return digest(GRAPH_VERSION, choice.kind, choice.part, sources)
        any_shape = self._site.family.part(choice.part).any_shape
        traced = list(map(len, choice.usual)) if any_shape else self._site.survey.to_trace(choice, self._site.spec)
        return digest(GRAPH_VERSION, choice.kind, choice.part, sources, traced)

    def _graph_path(self, name: str) -> Path:
        return self._site.workshop.folder / f"{name}.onnx"


def suits_inductor(choice: Choice) -> bool:
    return choice.exact and choice.part != ATTENTION and choice.way != IN_PARTS


def _done(result: object) -> Future:
    future: Future = Future()
    future.set_result(result)
    return future


@functools.cache
def _source_checksum(file: str) -> str:
    """A host that is updated may compute something else with the same classes."""
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()
