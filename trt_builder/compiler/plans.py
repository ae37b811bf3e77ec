"""Getting plans into the staging folder: from the store where it has them, and else from the workers."""

import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

import torch

from ..backends.tactic import InputRanges, Tactic
from ..core.errors import NotOnThisCard
from ..core.records import digest
from ..core.sources import checksum, own_checksum
from ..models.replica import StoredLinear
from ..store.files import write_atomically
from ..store.manifest import Choice, PlanRecord
from .context import BuildContext
from .process import tasks
from .process.workers import Workers
from .traces import BlockTraces

_EXPORTING = "compiler/export.py", "compiler/onnx_export.py", "graph/*.py", "models/**/*.py", "weights/formats/*.py"
_COMPILING = "backends/in*.py", "compiler/passes/*.py", "cuda/*.py", "kernels/int8*.py"
"""The sources that an exported graph, and beyond those a compiled plan, depend on."""
Result = PlanRecord | BaseException | None
"""A plan, or why there is none. None for a tactic without plans: Triton keeps our own kernels in its cache."""


class Plans:
    def __init__(self, context: BuildContext, exporters: Workers, compilers: Workers, reuse: bool = True) -> None:
        self._context, self._exporters, self._compilers = context, exporters, compilers
        self._reuse = reuse
        self._exports: dict[str, Future[None]] = {}

    @property
    def graphs(self) -> tuple[str, ...]:
        return tuple(sorted(name for name in self._exports if self._graph_path(name).exists()))

    def make(self, wanted: Sequence[tuple[Choice, Tactic]], progress: Callable[[float], None]) -> list[Result]:
        """Return one result for each choice and tactic. The workers are gone when this returns."""
        for choice, tactic in wanted:
            progress(0.0)  # Without workers, each export takes its time here.
            if tactic.build:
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

    def _order(self, choice: Choice, tactic: Tactic) -> Future:
        if tactic.build:
            return self._from_graph(choice)
        if tactic.compile:
            return self._from_python(choice, tactic)
        part, analysis = self._context.part(choice), self._context.analysis
        if part is None and isinstance(analysis, BlockTraces):
            return self._compilers.submit(tasks.compile_attention, analysis.attentions(choice), tactic.name)
        return (
            self._compilers.submit(tasks.compile_kernels, part, choice, tactic.name) if tactic.toolkit else _done(None)
        )

    def _export(self, choice: Choice) -> None:
        name = self._graph_id(choice)
        if name in self._exports:
            return
        if self._reuse and (stored := self._context.store.read_graph(name)):
            write_atomically(self._graph_path(name), stored)
            self._exports[name] = _done(None)
        else:
            traced = self._context.part(choice), *self._context.analysis.to_export(choice)
            self._exports[name] = self._exporters.submit(tasks.export, self._graph_path(name), choice.block, *traced)

    def _from_graph(self, choice: Choice) -> Future:
        context, name = self._context, self._graph_id(choice)
        if self._exports[name].exception():
            return self._exports[name]
        ranges = InputRanges(choice.low, choice.usual, choice.high)
        key = digest(name, ranges, context.spec.environment)
        operands = context.analysis.part_named(choice.part).operand_shapes(
            context.network.get_submodule(choice.block), choice.usual
        )
        arguments = context.staging, key, self._graph_path(name), ranges, operands
        return self._stored(key) or self._compilers.submit(tasks.build_plan, *arguments)

    def _from_python(self, choice: Choice, tactic: Tactic) -> Future:
        context = self._context
        versions = torch.__version__, own_checksum(*_COMPILING), tactic.name
        key = digest(self._graph_id(choice), choice.usual, context.spec.environment.device, *versions)
        return self._stored(key) or self._compilers.submit(
            tasks.compile_part, context.staging, key, context.part(choice), choice, tactic.name
        )

    def _stored(self, key: str) -> Future | None:
        record = self._context.store.lend_plan(key, self._context.staging) if self._reuse else None
        return _done(record) if record else None

    def _graph_id(self, choice: Choice) -> str:
        context = self._context
        block, part = context.network.get_submodule(choice.block), context.analysis.part_named(choice.part)
        exporter = own_checksum(*_EXPORTING)
        if context.spec.traced:  # The part's name has a digest of its arithmetic.
            weights = [(name, weight.shape, str(weight.dtype)) for name, weight in part.weights(block).items()]
            products = [vars(layer).get("fp8_inputs") for layer in block.modules()]
            products += [x.settings for x in block.modules() if isinstance(x, StoredLinear) and x.settings]
            return digest(exporter, choice.part, weights, products, context.analysis.to_export(choice))
        sources = sorted({checksum(Path(inspect.getfile(type(layer)))) for _, layer in context.family.layers(block)})
        return digest(exporter, choice.kind, choice.part, sources, list(map(len, choice.usual)))

    def _graph_path(self, name: str) -> Path:
        return self._context.staging.folder / f"{name}.onnx"


def is_a_fault(result: Result) -> bool:
    """Tell whether a tactic has failed, as against declining a part or a card."""
    return isinstance(result, BaseException) and not isinstance(result, NotOnThisCard | NotImplementedError)


def _done(result: object) -> Future:
    future: Future = Future()
    future.set_result(result)
    return future
