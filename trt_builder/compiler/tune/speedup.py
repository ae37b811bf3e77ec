"""What the tuner's choices gain on traced blocks."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.open_sizes import shape_under
from ...cuda.timing import Timer, race
from ...graph.block import BlockGraph
from ...graph.call_outs import OBJECT, CallOut, hooked
from ...graph.signature import filled, from_json, join
from ...models.settings import give_settings, settings_of
from ...models.traced import TracedFamily
from ...runtime.block.attention import Attention
from ...runtime.block.call import TracedCall
from ...runtime.block.chunks import by_chunk
from ...runtime.dispatch import Dispatch
from ...runtime.engine import Engine
from ...store.manifest import Choice, Trace
from ...weights.seeded import seeded_tensor
from ..context import BuildContext
from ..process.link import Link
from ..traces import BlockTraces

_WORTH_A_PLAN = 0.98


def without_idle_plans(choices: Sequence[Choice]) -> list[Choice]:
    """Drop each choice for exact shapes that is no faster than the one for all sizes."""

    def pays(exact: Choice) -> bool:
        key = exact.kind, exact.part
        opened = next((c for c in choices if (c.kind, c.part) == key and not c.exact and c.timings), None)
        if opened and opened.usual != exact.usual:  # Their times say nothing, but the other's tactic may be better.
            return opened.tactic == exact.tactic
        return _ms(exact) < _WORTH_A_PLAN * (_ms(opened) if opened else 1e9)

    return [choice for choice in choices if not choice.exact or pays(choice)]


def speedup_of(context: BuildContext, analysis: BlockTraces, choices: Sequence[Choice], link: Link) -> float:
    """Return the speed-up over the host's blocks and their Python, by the longest trace of each kind and method."""

    def timed(trace: Trace, graph: BlockGraph) -> list[float]:
        both = _turns(context, analysis.family, engine, trace, graph)
        times, _ = race([Timer([each], context.device, in_a_graph=False) for each in both])
        link.require_the_turn()
        return [analysis.counts[trace.kind] * ms for ms in times]

    engine = Engine(choices, context.plan)
    chosen = longest(analysis.graphs())
    times = [link.in_a_turn(functools.partial(timed, *each), context.leave_the_card) for each in chosen]
    return sum(theirs for theirs, _ in times) / sum(ours for _, ours in times) if times else 0.0


def longest(traces: Iterable[tuple[Trace, BlockGraph]]) -> list[tuple[Trace, BlockGraph]]:
    """Return one for each kind and method. A model may first run its blocks on the prompt alone."""

    def elements(each: tuple[Trace, BlockGraph]) -> int:
        shapes = (shape for step in each[1].steps for shape in step.shapes)
        return sum(math.prod(shape_under(shape, each[1].sizes.example)) for shape in shapes)

    return list({(x.kind, x.example.method): (x, graph) for x, graph in sorted(traces, key=elements)}.values())


def _ms(choice: Choice) -> float:
    """Return a choice's time, or infinity if it could not be timed, as when memory ran out."""
    return choice.timings.get(choice.tactic, math.inf)


def _turns(
    context: BuildContext, family: TracedFamily, engine: Engine, trace: Trace, graph: BlockGraph
) -> list[Callable[[], Any]]:
    """Return the host's block, and its graph. In both, a patch takes no time, and gives tensors like those it gave."""
    block, example = context.seeded_block(trace.block), trace.example

    def seeded(signature: str, sizes: Sequence[int]) -> Any:
        tensors, numbers = filled(from_json(signature), sizes, lambda *like: seeded_tensor(*like, context.device))  # type: ignore[call-arg]
        return join(from_json(signature), tensors, numbers, lambda at: functools.partial(given, f"{OBJECT} {at}", None))

    def given(target: str, function: Any, *args: Any, **kwargs: Any) -> Any:
        return next(results[target])

    returned = [(each.target, seeded(each.signature, each.sizes)) for each in example.results]
    results = {target: itertools.cycle([x for own, x in returned if own == target]) for target, _ in returned}
    sizes = shape_under(graph.sizes.sizes[: len(example.sizes)], graph.sizes.example)
    args, kwargs = seeded(example.arguments, sizes)
    call = TracedCall(family, context.host, block, args, kwargs, example.options)
    give_settings(block, settings_of(block) | dict(example.settings))  # type: ignore[arg-type]
    dispatch = Dispatch(engine, {block: trace.kind}, context.dtype)

    def call_out(out: CallOut, tensors: list[Tensor], numbers: list[int]) -> Any:
        if out.target in results or out.heads:
            return call.split(
                Attention(out, tensors).exactly(dispatch, block) if out.heads else given(out.target, None)
            )
        args, kwargs = call.join(out.arguments, tensors, numbers)
        return call.split(call.function_of(out.target)(*args, **kwargs))

    def hosts() -> Any:
        with torch.inference_mode(), hooked(block, results, given):
            return family.forward(block, *args, **kwargs)

    def ours() -> Any:
        inputs = [call.leaves.tensors[at] for at in graph.inputs]
        with torch.inference_mode():
            return graph.run(inputs, sizes, lambda part, some: by_chunk(dispatch, part, block, some), call_out)

    return [hosts, ours]
