"""Which parts a network of traced blocks runs: from the calls that the host has seen, or else from its description."""

import copy
import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from .. import backends
from ..core.errors import NotCovered, UnsupportedModel
from ..core.host import Host
from ..core.open_sizes import LONGEST, shape_under
from ..core.profiles import CallShape
from ..core.records import to_json
from ..graph.block import TOO_LARGE, Program, program_from
from ..graph.part import part_named
from ..models.settings import ABSENT, Settings, agree, give_settings, settings_of
from ..models.traced import TracedFamily
from ..runtime.block.call import TracedCall
from ..runtime.engine import OTHER_SETTINGS
from ..runtime.guards.sources import is_current, source_of
from ..store import Spec
from ..store.manifest import ATTENTION, Choice, Example, Shapes, Trace, is_full
from .process.request import Request
from .shape_analysis import Use
from .tracing.examples import narrowed
from .tracing.reads import Reads
from .tracing.tracer import program_for

log = logging.getLogger(__name__)


class BlockTraces:
    def __init__(
        self, network: nn.Module, family: TracedFamily, host: Host, forward: Callable[[CallShape], Any]
    ) -> None:
        self.family, self._host, self._forward = family, host, forward
        self._blocks = family.find_blocks(network)
        self.kinds = {block: family.kind(block) for block in self._blocks.values()}
        self.counts = Counter(self.kinds.values())
        self.traces: list[Trace] = []
        self._paths: dict[tuple[str, tuple[str, ...]], str | None] = {}

    def trace(self, request: Request, stored: Sequence[Trace], progress: Callable[[], None]) -> None:
        """An engine's traces are kept. Those of code that has changed are made again, and in a rebuild all are."""
        environment = request.spec.environment
        bounded = environment.backend != backends.TORCH and (
            environment.backend == backends.TENSORRT or request.device != "cpu"
        )
        self.traces = [trace for trace in stored if is_current(trace.source) and not request.again]
        earlier = filter(None, (self._as_called_now(trace) for trace in stored if trace not in self.traces))
        examples = [*earlier, *request.examples]
        for example in examples if examples or self.traces else self._described(request.spec):
            if self._is_new(example):
                progress()
                trace = self._traced(example, bounded)
                alike = (old for old in self.traces if old.example.guards == trace.example.guards)
                if not any(trace.program and replace(old, example=trace.example) == trace for old in alike):
                    self.traces.append(trace)

    def programs(self) -> Iterator[tuple[Trace, Program]]:
        return ((trace, program_from(trace.program)) for trace in self.traces if trace.program)

    def choices(self, spec: Spec, exact_too: bool = False) -> list[Choice]:
        """One for each part at all sizes, and perhaps one at its example's. None has a plan yet."""
        found: dict[tuple[Any, ...], Choice] = {}
        exact_too &= not self.family.example_elements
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

    def _as_called_now(self, trace: Trace) -> Example | None:
        """Return the example of a stored trace for this release's block, unless its classes or functions are gone."""
        if (block := self._blocks.get(trace.block)) is None:
            return None
        example, kind = trace.example, self.family.kind(block, without=trace.example.layers)
        settings = settings_of(block) | {key: value for key, value in example.settings if value != ABSENT}
        with suppress(NotCovered, LookupError, AttributeError):
            narrowed(example, (), block, self._host.packages)
            return replace(example, kind=kind, settings=tuple(settings.items()))
        return None

    def _is_new(self, example: Example) -> bool:
        settings: Settings = dict(example.settings)  # type: ignore[arg-type]
        own = [x for x in self.traces if x.example.kind == example.kind and agree(x.example.settings, settings)]
        if is_full(own, self.traces):
            return False
        if (path := self._path_of(example)) is None:
            return not own
        seen = functools.cache(lambda options: narrowed(example, options, self._blocks[path], self._host.packages))
        return not any(_answers(trace, seen(trace.example.options)) for trace in own)

    def _path_of(self, example: Example) -> str | None:
        if (key := (example.kind, example.layers)) not in self._paths:
            kinds = ((path, self.family.kind(block, without=example.layers)) for path, block in self._blocks.items())
            self._paths[key] = next((path for path, kind in kinds if kind == example.kind), None)
        return self._paths[key]

    def _traced(self, example: Example, bounded: bool) -> Trace:
        """Trace it without its options, and again for as long as it asks for one that it was not given."""
        if (path := self._path_of(example)) is None:
            return Trace(Example(example.kind, example.layers, "[]", ()), source_of(()), cause=OTHER_SETTINGS)
        block, packages = copy.deepcopy(self._blocks[path]), self._host.packages
        settings: Settings = dict(example.settings)  # type: ignore[arg-type]
        reads = Reads(block, packages, give_settings(block, settings))
        given, wanted = None, narrowed(example, (), block, packages)
        while given is None or given.arguments != wanted.arguments:
            given, program, cause = wanted, "", ""
            try:
                program = to_json(program_for(block, given, self.family, self._host, bounded, reads))
            except NotCovered as error:
                log.warning("%s cannot be traced", path, exc_info=True)
                cause = str(error)
            wanted = narrowed(example, reads.options - set(self.family.idle_options), block, packages)
        read = tuple((key, settings.get(key, ABSENT)) for key in sorted(reads.settings))
        facts = source_of(reads.modules), self.kinds[self._blocks[path]], path, program, cause
        return Trace(replace(wanted, settings=read), *facts)

    def _described(self, spec: Spec) -> list[Example]:
        """From the host's own forward on the meta device. The profile's largest call may need wider ranges."""
        found: dict[Example, None] = {}

        def record(block: nn.Module, args: Any, kwargs: Any) -> None:
            call = TracedCall(self.family, block, args, kwargs, None, self._host.packages)
            found[call.example(self.kinds[block], (), settings_of(block))] = None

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


def _answers(trace: Trace, example: Example) -> bool:
    """What a patch gives can be held against a program only as that runs."""
    if trace.example.form != example.form:
        return False
    if (trace.example.sizes, trace.example.results) == (example.sizes, example.results):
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
