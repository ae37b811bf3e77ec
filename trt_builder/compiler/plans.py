"""Getting plans into the staging folder: from the store where it has them, and else from the workers."""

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
from .context import BuildContext
from .workers import Workers

GRAPH_VERSION = 1
"""Raise this when the same block would be exported or compiled differently."""

Result = PlanRecord | BaseException | None
"""A plan, or why there is none. None for our own kernels, which Triton keeps in its cache."""


class Plans:
    def __init__(self, context: BuildContext, exporters: Workers, compilers: Workers, reuse: bool = True) -> None:
        self._context, self._exporters, self._compilers = context, exporters, compilers
        self._reuse = reuse
        self._exports: dict[str, Future[None]] = {}

    @property
    def graphs(self) -> tuple[str, ...]:
        return tuple(sorted(name for name in self._exports if self._graph_path(name).exists()))

    def make(self, wanted: Sequence[tuple[Choice, str]], progress: Callable[[float], None]) -> list[Result]:
        """One result for each choice and tactic. The workers are gone when this returns."""
        for choice, tactic in wanted:
            progress(0.0)  # Without workers, each export takes its time here.
            if tactic not in (backends.INDUCTOR, *fused.TACTICS):
                self._export(choice)
        try:
            orders = []
            for index, (choice, tactic) in enumerate(wanted):
                progress(0.5 * index / len(wanted))
                orders.append(self._order(choice, tactic))
            self._exporters.stop()
            results: list[Result] = []
            for index, order in enumerate(orders):
                progress(0.5 + 0.5 * index / len(wanted))
                results.append(order.exception() or order.result())
            return results
        finally:
            self._compilers.stop()

    def _order(self, choice: Choice, tactic: str) -> Future:
        if tactic in fused.TACTICS:
            return self._compilers.submit(tasks.compile_kernels, choice, tactic)
        return self._with_inductor(choice) if tactic == backends.INDUCTOR else self._on_backend(choice)

    def _export(self, choice: Choice) -> None:
        name = self._graph_id(choice)
        if name in self._exports:
            return
        if self._reuse and (stored := self._context.store.read_graph(name)):
            write_atomically(self._graph_path(name), stored)
            self._exports[name] = _done(None)
        else:
            traced = self._context.survey.to_trace(choice, self._context.spec)
            self._exports[name] = self._exporters.submit(tasks.export, self._graph_path(name), choice, *traced)

    def _on_backend(self, choice: Choice) -> Future:
        context, name = self._context, self._graph_id(choice)
        if self._exports[name].exception():
            return self._exports[name]
        ranges = InputRanges(choice.low, choice.usual, choice.high)
        key = digest(name, ranges, context.spec.environment)
        operands = context.family.part(choice.part).operand_shapes(
            context.network.get_submodule(choice.block), choice.usual
        )
        arguments = context.staging, key, self._graph_path(name), ranges, operands
        return self._stored(key) or self._compilers.submit(tasks.build_plan, *arguments)

    def _with_inductor(self, choice: Choice) -> Future:
        context = self._context
        key = digest(self._graph_id(choice), choice.usual, context.spec.environment.device, torch.__version__)
        return self._stored(key) or self._compilers.submit(tasks.compile_with_inductor, context.staging, key, choice)

    def _stored(self, key: str) -> Future | None:
        record = self._context.store.lend_plan(key, self._context.staging) if self._reuse else None
        return _done(record) if record else None

    def _graph_id(self, choice: Choice) -> str:
        layers = self._context.family.layers(self._context.network.get_submodule(choice.block))
        sources = sorted({_source_checksum(inspect.getfile(type(layer))) for _, layer in layers})
        if not self._context.family.block_by_block:
            return digest(GRAPH_VERSION, choice.kind, choice.part, sources)
        any_shape = self._context.family.part(choice.part).any_shape
        traced = (
            list(map(len, choice.usual)) if any_shape else self._context.survey.to_trace(choice, self._context.spec)
        )
        return digest(GRAPH_VERSION, choice.kind, choice.part, sources, traced)

    def _graph_path(self, name: str) -> Path:
        return self._context.staging.folder / f"{name}.onnx"


def suits_inductor(choice: Choice) -> bool:
    return choice.exact and choice.part != ATTENTION and choice.tactic != IN_PARTS


def _done(result: object) -> Future:
    future: Future = Future()
    future.set_result(result)
    return future


@functools.cache
def _source_checksum(file: str) -> str:
    """A host that is updated may compute something else with the same classes."""
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()
