"""A traced block after partitioning: an FX graph of parts, views and call-outs, and the sizes for which it holds."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..core.errors import NotCoveredNow
from ..core.lru import keep_recent
from ..core.open_sizes import Constraints, Expression, Symbols, shape_under
from ..core.reasons import Code
from ..core.records import digest, from_plain
from ..store.manifest import ATTENTION
from .call_outs import CallOut
from .operators import operand, symbol
from .part import TracedPart
from .serialization import Nodes, load
from .signature import Leaves, Signature, as_tuples

_MAX_SOLVED = 256
RunPart = Callable[[TracedPart, list[Tensor]], Sequence[Tensor]]
RunCallOut = Callable[[CallOut, list[Tensor], list[int]], tuple[Signature, Leaves]]
"""From a call's tensors and numbers to its result, split."""


class OtherResult(NotCoveredNow):
    """A call-out has given a result of another structure or size than the trace takes."""


@dataclass(frozen=True)
class SizeGuards:
    sizes: tuple[Any, ...]
    """The sizes of the arguments, and then of each call-out's result."""
    guards: tuple[Any, ...]
    assumptions: tuple[Any, ...]
    """That some lengths are not 1. A call that breaks one may still run, after a check of its own."""
    limits: tuple[Any, ...]
    """Guards that come from the plans, not from the block's code."""
    example: dict[str, int]
    """The symbols' values in the call that was traced."""
    low: dict[str, int] = field(default_factory=dict)
    high: dict[str, int] = field(default_factory=dict)
    """The range of each symbol, where a backend needs one."""

    @functools.cached_property
    def constraints(self) -> Constraints:
        return Constraints(list(self.sizes), [*self.guards, *self.limits])

    def solve(self, sizes: tuple[int, ...]) -> Symbols | None:
        """Return the symbols' values for a call, or None if it breaks a guard."""
        if sizes not in self._solved:
            keep_recent(self._solved, sizes, self.constraints.solve(sizes), _MAX_SOLVED)
        return self._solved[sizes]

    @functools.cached_property
    def _solved(self) -> dict[tuple[int, ...], Symbols | None]:
        return {}


@dataclass(frozen=True)
class Subgraph:
    nodes: Any
    weights: tuple[str, ...]


@dataclass(frozen=True)
class Step:
    """One use of a part or of a call-out, with the nodes of the tensors that it is given."""

    what: TracedPart | CallOut
    given: Nodes
    outer: Nodes = field(repr=False)

    @property
    def shapes(self) -> list[list[Expression]]:
        return [kind[1] for *_, kind in self.given]

    def inputs(self, symbols: Symbols, make: Callable[[tuple[int, ...], torch.dtype], Tensor]) -> list[Any]:
        """Return what it would be given, with tensors from `make(shape, dtype)`."""

        def made(node: list[Any]) -> Any:
            if node[0] == operand.__name__:
                return operand(*(made(self.outer[x["value"]]) if isinstance(x, dict) else x for x in node[1]))
            return make(shape_under(node[3][1], symbols), getattr(torch, node[3][0]))

        return list(map(made, self.given))


@dataclass(frozen=True)
class BlockGraph:
    nodes: Any
    """The outer graph, as `serialization.save` gives it."""
    subgraphs: dict[str, Subgraph]
    calls: tuple[CallOut, ...]
    sizes: SizeGuards
    inputs: tuple[int, ...]
    """The places, among the block's tensors, of those that the graph reads."""
    result: Any
    results: tuple[int, ...]
    numbers: tuple[Any, ...]
    """The signature of the block's result, the output for each of its tensors, and its numbers."""
    written: tuple[tuple[int, ...], ...]
    """Each tensor that the block writes into, with the output that it leaves there."""
    returned: tuple[tuple[int, ...], ...]
    """Each result that is one of the block's tensors, with that tensor."""

    @functools.cached_property
    def id(self) -> str:
        return digest(self.nodes, self.calls, self.sizes, self.inputs, self.result, self.results, self.written)

    @functools.cached_property
    def signature(self) -> Signature:
        return as_tuples(self.result)

    @functools.cached_property
    def parts(self) -> dict[str, TracedPart]:
        return {name: TracedPart.of(name, each.nodes, each.weights) for name, each in self.subgraphs.items()}

    @functools.cached_property
    def steps(self) -> list[Step]:
        tables: dict[str, Any] = {"part": self.parts, "attention": self.calls, "call_out": self.calls}
        uses = ((tables[target][args[1]], args[2]) for target, args, _, _ in self.nodes if target in tables)
        return [Step(what, [self.nodes[each["value"]] for each in tensors], self.nodes) for what, tensors in uses]

    @functools.cached_property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(call.target for call in self.calls))

    @functools.cached_property
    def timed(self) -> list[tuple[str, float]]:
        """The names of its choices, each with a weight for its time. An attention counts by its work in the example."""
        attentions = (step.shapes for step in self.steps if isinstance(step.what, CallOut) and step.what.heads)
        pairs = ((shape_under(q, self.sizes.example), shape_under(k, self.sizes.example)) for q, k, *_ in attentions)
        work = [math.prod(q) * k[-2] for q, k in pairs]
        return [(name, 1.0) for name in self.parts] + [(ATTENTION, x / max(work)) for x in work]

    @functools.cached_property
    def symbols_read(self) -> list[str]:
        """The open sizes that its work depends on, beside its inputs' shapes. A block's index is seldom one."""
        return [args[1] for target, args, _, _ in self.nodes if target == symbol.__name__]

    def growth(self, sizes: tuple[int, ...]) -> float:
        """Return how many times as large as in the example the largest input of the first step is."""
        if sizes not in self._growths:
            shapes, both = (
                next(step.shapes for step in self.steps if step.shapes),
                (self.solve(sizes), self.sizes.example),
            )
            now, then = (max(math.prod(shape_under(shape, symbols)) for shape in shapes) for symbols in both)
            keep_recent(self._growths, sizes, now / max(then, 1), _MAX_SOLVED)
        return self._growths[sizes]

    def solve(self, sizes: tuple[int, ...]) -> Symbols:
        if (symbols := self.sizes.solve(sizes)) is None:
            raise OtherResult(Code.OTHER_RESULT())
        return symbols

    def run(
        self, inputs: Sequence[Tensor], sizes: tuple[int, ...], part: RunPart, call_out: RunCallOut
    ) -> tuple[Sequence[Tensor], Symbols]:
        """Return the outputs, and the symbols with those that call-outs have added."""
        run = _Run(self, inputs[0].device, sizes, self.solve(sizes), part, call_out)
        return self.forward(run, *inputs), run.symbols

    def compile(self) -> None:
        """Have FX make its Python now, and not in the first call."""
        _ = self.forward, self.id, self.timed

    @functools.cached_property
    def forward(self) -> Callable[..., Sequence[Tensor]]:
        return load(self.nodes, "run").forward

    @functools.cached_property
    def _growths(self) -> dict[tuple[int, ...], float]:
        return {}


@dataclass
class _Run:
    """One call of a block's outer graph: see `operators.Run`."""

    graph: BlockGraph
    device: Any
    sizes: tuple[int, ...]
    symbols: Symbols
    run_part: RunPart
    run_call_out: RunCallOut

    def part(self, name: str, tensors: list[Tensor]) -> Sequence[Tensor]:
        return self.run_part(self.graph.parts[name], tensors)

    def call_out(self, index: int, tensors: list[Tensor], numbers: list[int]) -> Sequence[Tensor]:
        signature, leaves = self.run_call_out(call := self.graph.calls[index], tensors, numbers)
        if signature != call.result:
            raise OtherResult(Code.OTHER_RESULT())
        self.sizes += leaves.sizes
        self.symbols = self.graph.solve(self.sizes)
        return leaves.tensors


@functools.lru_cache(256)
def block_graph(text: str) -> BlockGraph:
    """Read the graph of a trace."""
    return from_plain(BlockGraph, json.loads(text))
