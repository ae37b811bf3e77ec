"""A block as it was traced: its parts, and the views and call-outs between them."""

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
from ..core.open_sizes import Constraints, Symbols, evaluate, shape_under
from ..core.records import digest, from_plain, optional
from ..store.manifest import ATTENTION
from .part import Frame, TracedPart, last_uses, part_named, values_in
from .signature import Leaves, Signature, as_tuples

LAYER, OBJECT, FUNCTION, OPERATOR = "layer", "object", "function", "operator"
SIZE_INPUT = torch.int32
TOO_LARGE = "their tensors are too large for plans"
_MAX_SOLVED = 256


class OtherResult(NotCoveredNow):
    def __init__(self) -> None:
        super().__init__("a patch gives something else than when they were traced")


@dataclass(frozen=True)
class CallOut:
    target: str
    """A kind and a name: a layer's path, an object's number, or an attention or operator as "module:name"."""
    arguments: Any
    numbers: tuple[Any, ...]
    result: Any
    heads: int = 0
    """Of an attention that any tactic can compute from the first three tensors."""
    split_result: bool = False
    """It gives each head an axis of its own."""
    preferred: str = optional("")
    """Of an attention: the path of the layer through which the model's file may choose another."""
    cause: str = optional("")
    """Why no plan or tactic can take its place, as the end of a sentence. A patch has none."""

    def __post_init__(self) -> None:
        for name in ("arguments", "result"):
            object.__setattr__(self, name, as_tuples(getattr(self, name)))


@dataclass(frozen=True)
class Step:
    """A part, a view that costs nothing in PyTorch, or a call-out."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    part: str | None = None
    size_inputs: tuple[Any, ...] = ()
    """Sizes that the part needs and that no input has. Each is handed over as the length of a further input."""
    view: Any = None
    call: CallOut | None = None
    shapes: tuple[Any, ...] = ()
    """Of all that it is given."""


@dataclass(frozen=True)
class Program:
    """Values are numbered, and the first are the tensors among the block's arguments."""

    sizes: tuple[Any, ...]
    """Those of the arguments, then those of each call-out's result."""
    guards: tuple[Any, ...]
    assumptions: tuple[Any, ...]
    """That some lengths are not 1. A call that breaks one may still run, after a check of its own."""
    limits: tuple[Any, ...]
    """Guards that come from the plans, not from the block's code."""
    example: dict[str, int]
    """The symbols in the call that was traced."""
    steps: tuple[Step, ...]
    result: Any
    results: tuple[int, ...]
    """The values of the tensors in `result`."""
    numbers: tuple[Any, ...]
    written: tuple[tuple[int, ...], ...]
    """Each input that the block writes into, with the value that it leaves there."""
    returned: tuple[tuple[int, ...], ...]
    """Each result that is one of the inputs, with that input."""
    low: dict[str, int] = field(default_factory=dict)
    high: dict[str, int] = field(default_factory=dict)
    """The range of each symbol, where a backend needs one."""

    @functools.cached_property
    def id(self) -> str:
        return digest(self)

    @functools.cached_property
    def constraints(self) -> Constraints:
        return Constraints(list(self.sizes), [*self.guards, *self.limits])

    @functools.cached_property
    def signature(self) -> Signature:
        return as_tuples(self.result)

    @functools.cached_property
    def outputs(self) -> list[int]:
        return list(dict.fromkeys([*self.results, *(value for _, value in self.written)]))

    @functools.cached_property
    def inputs(self) -> list[int]:
        """Those that it reads."""
        read = {number for step in self.steps for number in step.inputs} | set(self.outputs)
        return sorted(read - {number for step in self.steps for number in step.outputs})

    @functools.cached_property
    def calls(self) -> list[CallOut]:
        return [step.call for step in self.steps if step.call]

    @functools.cached_property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(call.target for call in self.calls))

    @functools.cached_property
    def timed(self) -> list[tuple[str, float]]:
        """The names of its choices, each with the share of its time. An attention counts by its work in the example."""
        attentions = (step.shapes for step in self.steps if step.call and step.call.heads)
        pairs = ((shape_under(q, self.example), shape_under(k, self.example)) for q, k, *_ in attentions)
        work = [math.prod(q) * k[-2] for q, k in pairs]
        return [(step.part, 1.0) for step in self.steps if step.part] + [(ATTENTION, x / max(work)) for x in work]

    def growth(self, sizes: tuple[int, ...]) -> float:
        """How many times as large as in the example the largest input of its first step is."""
        if sizes not in self._growths:
            shapes = next(step.shapes for step in self.steps if step.shapes)
            both = self._require(sizes), self.example
            now, then = (max(math.prod(shape_under(shape, symbols)) for shape in shapes) for symbols in both)
            keep_recent(self._growths, sizes, now / max(then, 1), _MAX_SOLVED)
        return self._growths[sizes]

    def solve(self, sizes: tuple[int, ...]) -> Symbols | None:
        if sizes not in self._solved:
            keep_recent(self._solved, sizes, self.constraints.solve(sizes), _MAX_SOLVED)
        return self._solved[sizes]

    def run(
        self,
        inputs: Sequence[Tensor],
        sizes: tuple[int, ...],
        part: Callable[[TracedPart, list[Tensor]], Sequence[Tensor]],
        call_out: Callable[[CallOut, list[Tensor], list[int]], tuple[Signature, Leaves]],
    ) -> tuple[list[Tensor], Symbols]:
        """From `self.inputs` to `self.outputs`. `call_out` gets a call's tensors and numbers, and splits its result."""
        frame = Frame(None, inputs[0].device, self._require(sizes), dict(zip(self.inputs, inputs, strict=True)))
        for step, done in zip(self.steps, self._unused, strict=True):
            given = [frame.values[number] for number in step.inputs]
            if step.part:
                lengths = (evaluate(each, frame.symbols) for each in step.size_inputs)
                given += [torch.empty(length, dtype=SIZE_INPUT, device=frame.device) for length in lengths]
                frame.values.update(zip(step.outputs, part(part_named(step.part), given), strict=True))
            elif step.call:
                signature, leaves = call_out(step.call, given, [evaluate(n, frame.symbols) for n in step.call.numbers])
                if signature != step.call.result:
                    raise OtherResult
                frame.symbols = self._require(sizes := sizes + leaves.sizes)
                frame.values.update(zip(step.outputs, leaves.tensors, strict=True))
                del leaves
            else:
                frame.run(step.view)
            for number in done:
                del frame.values[number]
        return [frame.values[number] for number in self.outputs], frame.symbols

    def _require(self, sizes: tuple[int, ...]) -> Symbols:
        if (symbols := self.solve(sizes)) is None:
            raise OtherResult
        return symbols

    @functools.cached_property
    def _growths(self) -> dict[tuple[int, ...], float]:
        return {}

    @functools.cached_property
    def _solved(self) -> dict[tuple[int, ...], Symbols | None]:
        return {}

    @functools.cached_property
    def _unused(self) -> list[list[int]]:
        return last_uses([step.inputs for step in self.steps], self.outputs)


def view_step(node: Any) -> Step:
    return Step(tuple(values_in(node[1:3])), tuple(node[3]), view=node)


@functools.lru_cache(256)
def program_from(text: str) -> Program:
    return from_plain(Program, json.loads(text))
