"""The traces of one build: those that the engine has, and those of the calls that the host has seen since."""

import copy
import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .. import backends
from ..core.errors import NotCovered, UnsupportedModel
from ..core.host import Host
from ..core.open_sizes import LONGEST, Symbols, shape_under
from ..core.profiles import CallShape
from ..core.reasons import Code
from ..core.records import digest, to_json
from ..core.sources import is_current, source_of
from ..graph.block import BlockGraph, SizeGuards, Step, block_graph
from ..graph.call_outs import CallOut
from ..graph.part import Part, TracedPart
from ..kernels.int8_operators import triton_multiplies_int8
from ..models.layers import defining_modules
from ..models.settings import ABSENT, Settings, agree, give_settings, settings_of
from ..models.traced import TracedFamily
from ..runtime.block.attention import Attention
from ..runtime.block.call import TracedCall
from ..runtime.interception import with_forwards
from ..store import Manifest, Spec, Store
from ..store.manifest import ATTENTION, Choice, Example, Shapes, Trace
from ..store.traces import by_last_use, is_full, within_bounds
from ..weights.seeded import on_meta
from .process.request import Request
from .tracing.examples import narrowed
from .tracing.reads import Reads
from .tracing.tracer import trace_block

_FEW_KEYS = 1024
_MOST_FOR_EXACT_PLANS = 8192
"""Tokens. With more, a plan for exact shapes gains nothing, and a part may run in chunks."""
log = logging.getLogger(__name__)


class BlockTraces:
    def __init__(
        self, network: nn.Module, family: TracedFamily, host: Host, forward: Callable[[CallShape], Any]
    ) -> None:
        self.family, self._host, self._forward = family, host, forward
        self._blocks = family.find_blocks(network)
        # A plan of Inductor's is for one release of PyTorch, so hosts with different ones share no choice.
        self.kinds = {block: digest(family.kind(block), torch.__version__) for block in self._blocks.values()}
        self.counts = Counter(self.kinds.values())
        self.traces: list[Trace] = []
        """Those of this host's code, and those of other hosts that share the engine."""
        self._paths: dict[tuple[str, tuple[str, ...]], str | None] = {}

    @property
    def own(self) -> list[Trace]:
        return [trace for trace in self.traces if is_current(trace.source)]

    def trace(self, request: Request, store: Store, stored: Manifest | None, progress: Callable[[], None]) -> None:
        """Add the request's examples. A rebuild, and the first build after an update, also trace earlier ones again."""
        environment, before, started = request.spec.environment, stored.traces if stored else (), time.time()
        on_a_card = environment.backend != backends.TORCH and request.device != "cpu"
        bounded, examples = on_a_card or environment.backend == backends.TENSORRT, list(request.examples)
        kernels = request.device == "cpu" or triton_multiplies_int8(torch.device(request.device))
        self.traces = [trace for trace in before if trace.is_readable and not request.again]
        if stored and not self.own:
            examples += filter(None, map(self._as_called_now, by_last_use(store, stored.name, before)))
        is_known = not (examples or self.own or request.spec.architecture.is_stage)
        for example in self._made_up(request.spec) if is_known else examples:
            if self._is_new(example, started):
                progress()
                trace = self._traced(example, bounded, kernels)
                alike = (old for old in self.own if old.example.guards == trace.example.guards)
                if not any(trace.graph and old.graph == trace.graph for old in alike):
                    self.traces.append(trace)
        self.traces = within_bounds(store, request.spec.name, self.traces)

    def graphs(self) -> Iterator[tuple[Trace, BlockGraph]]:
        return ((trace, block_graph(trace.graph)) for trace in self.own if trace.graph)

    def part_named(self, name: str) -> Part:
        return next(graph.parts[name] for _, graph in self.graphs() if name in graph.parts)

    def choices(self, spec: Spec, exact_too: bool = False) -> list[Choice]:
        """Return one for each part at all sizes, and perhaps one at its example's. None has a plan yet."""
        found: dict[tuple[Any, ...], Choice] = {}
        exact_too &= not self.family.example_elements
        for trace, graph in self.graphs():
            for choice, _ in self._choices_of(trace, graph):
                exact = replace(choice, low=choice.usual, high=choice.usual)
                is_short = max(graph.sizes.example.values(), default=0) <= _MOST_FOR_EXACT_PLANS
                for each in [choice, exact] if exact_too and is_short and choice.part != ATTENTION else [choice]:
                    found.setdefault(each.key, each)
        return list(found.values())

    def attentions(self, choice: Choice) -> list[tuple[Step, Symbols]]:
        """Return the steps that an attention's choice serves, each with its example's sizes. The first is its usual."""
        found = ((*each, graph) for trace, graph in self.graphs() for each in self._choices_of(trace, graph))
        return [(step, graph.sizes.example) for x, step, graph in found if x.key == choice.key]

    def choices_of_other_hosts(self, stored: Sequence[Choice], own: Sequence[Choice]) -> list[Choice]:
        others = (trace for trace in self.traces if trace.graph and not is_current(trace.source))
        needed = {(trace.kind, name) for trace in others for name in (*block_graph(trace.graph).subgraphs, ATTENTION)}
        taken = {each.key for each in own}
        return [x for x in stored if (x.kind, x.part) in needed and x.key not in taken]

    def to_export(self, choice: Choice) -> tuple[Shapes, list[list[int]] | None]:
        """Return the shapes to export a part at, and the axes to leave open."""
        part: Any = self.part_named(choice.part)
        sides = zip(choice.low, choice.high, strict=True)
        axes = [[at for at in range(len(low)) if low[at] != high[at]] for low, high in sides]
        return part.with_symbols(choice.low, choice.usual, choice.high), axes

    def _choices_of(self, trace: Trace, graph: BlockGraph) -> Iterator[tuple[Choice, Step]]:
        facts, count, attentions = (trace.kind, trace.block), self.counts[trace.kind], {}
        for step in graph.steps:
            if isinstance(step.what, CallOut) and step.what.heads:
                attentions[id(step)] = Attention(step.what, step.inputs(graph.sizes.example, on_meta)).shapes
        for step in graph.steps:
            if isinstance(step.what, TracedPart):
                yield Choice(*facts, step.what.name, *_span(graph.sizes, step.shapes), count), step
            elif usual := attentions.get(id(step)):
                # Beside a long attention, one to a prompt is tuned by itself.
                longest = max(other[1][1] for other in attentions.values() if other[0][2] == usual[0][2])
                keys = _FEW_KEYS if usual[1][1] <= _FEW_KEYS < longest // 4 else LONGEST
                # Some kernels refuse a single token, so that is left to PyTorch's own choice.
                low = tuple((1, min(shape[1], 2), *shape[2:]) for shape in usual)
                high = tuple((LONGEST, keys if at else LONGEST, *shape[2:]) for at, shape in enumerate(usual))
                yield Choice(*facts, ATTENTION, low, usual, high, count, heads=step.what.heads), step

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

    def _is_new(self, example: Example, since: float) -> bool:
        settings: Settings = dict(example.settings)  # type: ignore[arg-type]
        own = [x for x in self.own if x.example.kind == example.kind and agree(x.example.settings, settings)]
        if (path := self._path_of(example)) is None:
            return not own
        seen = functools.cache(lambda options: narrowed(example, options, self._blocks[path], self._host.packages))
        alike = [trace for trace in own if trace.example.pattern == seen(trace.example.options).pattern]
        return not (is_full(alike, self.own, since) or any(_answers(x, seen(x.example.options)) for x in alike))

    def _path_of(self, example: Example) -> str | None:
        if (key := (example.kind, example.layers)) not in self._paths:
            kinds = ((path, self.family.kind(block, without=example.layers)) for path, block in self._blocks.items())
            self._paths[key] = next((path for path, kind in kinds if kind == example.kind), None)
        return self._paths[key]

    def _traced(self, example: Example, bounded: bool, kernels: bool) -> Trace:
        """Trace a call without its options, and again for as long as it asks for one that it was not given."""
        if (path := self._path_of(example)) is None:
            unknown = Example(example.kind, example.layers, "[]", ())
            source = source_of(defining_modules(self.kinds, self._host.packages))  # Another host may have it.
            return Trace(unknown, source, reason=Code.OTHER_SETTINGS().stored, made=time.time())
        block, packages = copy.deepcopy(self._blocks[path]), self._host.packages
        settings: Settings = dict(example.settings)  # type: ignore[arg-type]
        reads = Reads(block, packages, give_settings(block, settings))
        given, wanted = None, narrowed(example, (), block, packages)
        while given is None or given.arguments != wanted.arguments:
            given, graph, reason = wanted, "", tuple[str, ...]()
            try:
                graph = to_json(trace_block(block, given, self.family, self._host, bounded, reads, kernels))
            except NotCovered as error:
                log.warning("%s cannot be traced", path, exc_info=True)
                reason = error.reason.stored
            wanted = narrowed(example, reads.options(self.family.idle_options), block, packages)
        read = tuple((key, settings.get(key, ABSENT)) for key in sorted(reads.settings))
        facts = source_of(reads.modules), self.kinds[self._blocks[path]], path, graph, reason, time.time()
        return Trace(replace(wanted, settings=read), *facts)

    def _made_up(self, spec: Spec) -> list[Example]:
        """Return the calls that the host's forward makes on the meta device. The largest may need wider ranges."""
        found: dict[Example, None] = {}
        kinds = {block: self.family.kind(block) for block in self.kinds}

        def record(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            call = TracedCall(self.family, self._host, block, args, kwargs, None)
            found[call.example(kinds[block], settings_of(block))] = None
            return self.family.forward(block, *args, **kwargs)

        for call in dict.fromkeys(
            [spec.call, replace(spec.corners[1], batch=spec.call.batch, tokens=spec.call.tokens)]
        ):
            try:
                with with_forwards({x: functools.partial(self.family.enter, record, x) for x in kinds}):
                    self._forward(call)
            except Exception as error:
                if call == spec.call:
                    message = f"The model's code cannot be followed without its weights, or does not take {call}."
                    raise UnsupportedModel(message) from error
        return list(found)


def _answers(trace: Trace, example: Example) -> bool:
    """Tell whether a trace is what the example would give. A patch's result is checked only at run time."""
    if trace.example.form != example.form:
        return False
    if (trace.example.sizes, trace.example.results) == (example.sizes, example.results):
        return True
    if not trace.graph:
        return trace.reason != Code.TOO_LARGE().stored
    return not example.results and block_graph(trace.graph).sizes.solve(example.sizes) is not None


def _span(sizes: SizeGuards, shapes: Any) -> tuple[Shapes, Shapes, Shapes]:
    """Return the smallest, the usual and the largest of some shapes."""
    usual = tuple(shape_under(shape, sizes.example) for shape in shapes)
    if not sizes.high:
        low, high = (tuple(tuple(x if isinstance(x, int) else end for x in s) for s in shapes) for end in (1, LONGEST))
        return low, usual, high
    ends = [[shape_under(shape, each) for each in (sizes.low, sizes.example, sizes.high)] for shape in shapes]
    return tuple(tuple(map(min, *some)) for some in ends), usual, tuple(tuple(map(max, *some)) for some in ends)
