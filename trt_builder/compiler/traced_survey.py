"""Which parts a network of traced blocks runs: from the calls that the host has seen, or else from its description."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from .. import backends
from ..core.errors import NotCovered, UnsupportedModel
from ..core.host import Host
from ..core.open_sizes import LONGEST, shape_under
from ..core.profiles import CallShape
from ..core.records import to_json
from ..models.transformer.blockwise import BlockwiseFamily
from ..models.transformer.graph import part_named
from ..models.transformer.program import TOO_LARGE, Program, program_from
from ..runtime.engine import OTHER_SETTINGS
from ..runtime.guards.sources import is_current, source_of
from ..runtime.traced_call import TracedCall, code_of
from ..store import Manifest, Spec
from ..store.manifest import ATTENTION, MAX_TRACES, Choice, Example, Shapes, Trace
from .request import Request
from .survey import Use
from .tracing import program_for

log = logging.getLogger(__name__)


class TracedSurvey:
    def __init__(
        self, network: nn.Module, family: BlockwiseFamily, host: Host, forward: Callable[[CallShape], Any]
    ) -> None:
        self.family, self._host, self._forward = family, host, forward
        self._blocks = family.find_blocks(network)
        self.kinds = {block: family.kind(block) for block in self._blocks.values()}
        self.counts = Counter(self.kinds.values())
        self.traces: list[Trace] = []

    def trace(self, request: Request, engine: Manifest | None, progress: Callable[[], None]) -> None:
        """An engine's traces are kept, but for those of code that has changed."""
        stored, environment = engine.traces if engine else (), request.spec.environment
        bounded = environment.backend != backends.TORCH and (
            environment.backend == backends.TENSORRT or request.device != "cpu"
        )
        self.traces = [trace for trace in stored if is_current(trace.source)]
        examples = [*(trace.example for trace in stored), *request.examples] or self._described(request.spec)
        for example in examples:
            if self._is_new(example):
                progress()
                trace = self._traced(example, bounded)
                alike = (old for old in self.traces if old.example.form == example.form)
                if not any(trace.program and replace(old, example=example) == trace for old in alike):
                    self.traces.append(trace)

    def programs(self) -> Iterator[tuple[Trace, Program]]:
        return ((trace, program_from(trace.program)) for trace in self.traces if trace.program)

    def choices(self, spec: Spec, exact_too: bool = False) -> list[Choice]:
        """One for each part at all sizes, and perhaps one at its example's. None has a plan yet."""
        found: dict[tuple[Any, ...], Choice] = {}
        exact_too &= not self.family.trial_elements
        for trace, program in self.programs():
            for choice in self._choices_of(trace, program):
                exact = replace(choice, low=choice.usual, high=choice.usual)
                for each in [choice, exact] if exact_too and choice.part != ATTENTION else [choice]:
                    found.setdefault((each.kind, each.part, each.low, each.high), each)
        return list(found.values())

    def to_trace(self, choice: Choice, spec: Spec) -> tuple[Shapes, list[list[int]] | None]:
        sides = zip(choice.low, choice.high, strict=True)
        axes = [[at for at in range(len(low)) if low[at] != high[at]] for low, high in sides]
        return part_named(choice.part).with_symbols(choice.low, choice.usual, choice.high), axes

    def uses(self, call: CallShape) -> list[Use]:
        return []

    def shares_halves(self, spec: Spec) -> bool:
        return False

    def _choices_of(self, trace: Trace, program: Program) -> Iterator[Choice]:
        facts, count = (trace.kind, trace.block), self.counts[trace.kind]
        for step in program.steps:
            if step.part:
                yield Choice(*facts, step.part, *_span(program, step.shapes), count)
            elif step.call and step.call.heads:
                shapes = (shape_under(shape, program.example) for shape in step.shapes[:3])
                usual = tuple((x[0], x[2], x[1] * x[3]) if len(x) == 4 else x for x in shapes)
                # Some kernels refuse a single token, so that is left to PyTorch's own choice.
                low = tuple((1, min(shape[1], 2), shape[2]) for shape in usual)
                high = tuple((LONGEST, LONGEST, shape[2]) for shape in usual)
                yield Choice(*facts, ATTENTION, low, usual, high, count, heads=step.call.heads)

    def _is_new(self, example: Example) -> bool:
        of_its_kind = [trace for trace in self.traces if trace.example.kind == example.kind]
        alike = [trace for trace in of_its_kind if trace.example.form == example.form]
        return len(of_its_kind) < MAX_TRACES and not any(_answers(trace, example) for trace in alike)

    def _traced(self, example: Example, bounded: bool) -> Trace:
        kinds = ((path, self.family.kind(block, without=example.layers)) for path, block in self._blocks.items())
        if (path := next((path for path, kind in kinds if kind == example.kind), None)) is None:
            return Trace(example, source_of(()), cause=OTHER_SETTINGS)
        block = self._blocks[path]
        trace = Trace(example, source_of(self._code(block).modules), self.kinds[block], path)
        try:
            return replace(trace, program=to_json(program_for(block, example, self.family, self._host, bounded)))
        except NotCovered as error:
            log.warning("%s cannot be traced", path, exc_info=True)
            return replace(trace, cause=str(error))

    def _described(self, spec: Spec) -> list[Example]:
        """From the host's own forward on the meta device. The profile's largest call may need wider ranges."""
        found: dict[Example, None] = {}

        def record(block: nn.Module, args: Any, kwargs: Any) -> None:
            words = self._code(block).words - set(self.family.idle_options)
            call = TracedCall(self.family.forward, block, args, kwargs, words, self._host.packages)
            found[call.example(self.kinds[block], ())] = None

        hooks = [block.register_forward_pre_hook(record, with_kwargs=True) for block in self.kinds]
        for call in dict.fromkeys(
            [spec.call, replace(spec.corners[1], batch=spec.call.batch, tokens=spec.call.tokens)]
        ):
            try:
                self._forward(call)
            except Exception as error:
                if call == spec.call:
                    raise UnsupportedModel(
                        f"The model's code cannot be followed without its weights, or does not take {call}."
                    ) from error
        for hook in hooks:
            hook.remove()
        return list(found)

    def _code(self, block: nn.Module) -> Any:
        return code_of(frozenset(map(type, block.modules())), self._host)


def _answers(trace: Trace, example: Example) -> bool:
    """What a patch gives can be held against a program only as that runs."""
    if trace.example == example:
        return True
    if not trace.program:
        return trace.cause != TOO_LARGE
    return not example.results and program_from(trace.program).solve(example.sizes) is not None


def _span(program: Program, shapes: Any) -> tuple[Shapes, Shapes, Shapes]:
    """The smallest, the usual and the largest."""
    usual = tuple(shape_under(shape, program.example) for shape in shapes)
    if not program.high:
        low, high = (tuple(tuple(x if isinstance(x, int) else end for x in s) for s in shapes) for end in (1, LONGEST))
        return low, usual, high
    sizes = [[shape_under(shape, each) for each in (program.low, program.example, program.high)] for shape in shapes]
    return tuple(tuple(map(min, *some)) for some in sizes), usual, tuple(tuple(map(max, *some)) for some in sizes)
