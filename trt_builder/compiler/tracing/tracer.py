"""From one call of a block to a graph that takes as many other sizes as it can."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from torch import fx, nn

from ...core.errors import NotCovered
from ...core.host import Host
from ...core.open_sizes import bind, renamed, shape_under
from ...core.reasons import Code, Reason
from ...cuda.symbolic import expression_of
from ...graph.block import BlockGraph, SizeGuards
from ...graph.signature import from_json, tensor_types
from ...models.traced import TracedFamily
from ...store.manifest import Example
from ..partition import partition
from ..passes import run_passes
from ..passes.rewriting import EXAMPLE, HAS_KERNELS, TIES
from .ranges import rigid_symbols, with_ranges, with_smaller_example
from .reads import Reads
from .recorder import Recorder, Untraceable

_MAX_UNTRACEABLE = 8
_MOST_IN_AN_EXAMPLE = 1 << 28
"""Elements. Code that fixes larger sizes goes through them in slices to save memory, which a plan would undo."""
_WIDE = 1024
_SIZE_LISTS = "sizes", "guards", "assumptions", "limits"


def trace_block(
    block: nn.Module,
    example: Example,
    family: TracedFamily,
    host: Host,
    bounded: bool,
    reads: Reads,
    kernels: bool = True,
) -> BlockGraph:
    """Trace a call, run the passes and partition. Raises NotCovered.

    With `bounded`, each size gets a range. `kernels` says that the card can run our own.
    """
    recorded = record_block(block, example, family, host, reads)
    module = recorded.builder.module()
    module.meta |= {EXAMPLE: recorded.sizes.example, HAS_KERNELS: kernels}
    run_passes(module)
    names = _tie(module, recorded)
    nodes, subgraphs, inputs = partition(module, block)
    sizes, numbers = (
        with_ranges(recorded.sizes) if bounded else recorded.sizes,
        (renamed(expression_of(x), names) for x in recorded.numbers),
    )
    results = recorded.result, recorded.results, tuple(numbers), recorded.written, recorded.returned
    graph = BlockGraph(nodes, subgraphs, tuple(recorded.calls), sizes, inputs, *results)
    if family.example_elements:
        shapes = [shape for step in graph.steps for shape in step.shapes]
        sizes = with_smaller_example(sizes, shapes, family.example_elements)
        if any(math.prod(shape_under(shape, sizes.example)) > _MOST_IN_AN_EXAMPLE for shape in shapes):
            raise NotCovered(Code.TOO_LARGE())
        return replace(graph, sizes=sizes)
    return graph


def record_block(block: nn.Module, example: Example, family: TracedFamily, host: Host, reads: Reads) -> Recorder:
    """Return the recording that takes the most sizes. Layers that cannot be traced become call-outs."""
    layers: dict[str, Reason] = {}
    closed = _closed_axes(example, family)

    def record(call: Example, fixed: Collection[int]) -> Recorder:
        recorder = Recorder(block, call, layers, host, reads)
        recorder.record(family, {*fixed, *closed})
        recorder.sizes = _without_ones(recorder.sizes) if closed else recorder.sizes
        return recorder

    # A batch of one would be fixed in the trace. What call-outs give for another batch is not known.
    lifted = example if example.results or closed else _with_a_batch(example)
    while True:
        if lifted != example:
            with suppress(NotCovered):
                return _taking(example, lifted, block, record)
        try:
            return _taking(example, example, block, record)
        except Untraceable as error:
            if error.layer in (None, *layers, *example.layers) or len(layers) == _MAX_UNTRACEABLE:
                raise
            layers = {path: reason for path, reason in layers.items() if not path.startswith(f"{error.layer}.")}
            layers[str(error.layer)] = error.reason


def _tie(module: fx.GraphModule, recorded: Recorder) -> dict[str, str]:
    """Give sizes that a pass has taken for equal one symbol, so that calls must too. Returns the new names."""
    names, sizes = dict[str, str](), recorded.sizes
    for pair in module.meta.get(TIES, ()):
        kept, other = sorted((names.get(name, name) for name in pair), key=sizes.sizes.index)
        names = {name: kept if own == other else own for name, own in (names | {other: kept}).items()}
    if names:
        recorded.builder.rename(names)
        lists = {key: tuple(renamed(x, names) for x in getattr(sizes, key)) for key in _SIZE_LISTS}
        example = {name: value for name, value in sizes.example.items() if names.get(name, name) == name}
        recorded.sizes = replace(sizes, example=example, **lists)  # type: ignore[arg-type]
    return names


def _taking(example: Example, call: Example, block: nn.Module, record: Callable[..., Recorder]) -> Recorder:
    """Return a recording of `call` that takes `example` too."""
    recordings = [first := record(call, _pairs(call) | _widths(call, block))]
    if rigid := rigid_symbols(first.sizes):
        fixed = {at for at, size in enumerate(first.sizes.sizes[: len(call.sizes)]) if _is_fixed(size, rigid)}
        with suppress(NotCovered):
            recordings.insert(0, record(call, fixed))
    for each in recordings:
        each.sizes = replace(each.sizes, example=each.sizes.example | bind(each.sizes.sizes, example.sizes))
        if each.sizes.solve(example.sizes) is not None:
            return each
    raise NotCovered(Code.TOO_LARGE())


def _closed_axes(example: Example, family: TracedFamily) -> set[int]:
    ranks = enumerate(rank for rank, _ in tensor_types(from_json(example.arguments)))
    axes = [(axis, family.open_axes(place)) for place, rank in ranks for axis in range(rank)]
    return {at for at, (axis, opened) in enumerate(axes) if opened is not None and axis not in opened}


def _without_ones(sizes: SizeGuards) -> SizeGuards:
    """Rule out a length of 1, at which code that slices frames off a chunk means another thing."""
    least = (["GreaterThan", name, 2] for name in sizes.example)
    return replace(sizes, guards=(*sizes.guards, *sizes.assumptions, *least), assumptions=())


def _is_fixed(size: object, rigid: set[str]) -> bool:
    return isinstance(size, int) or (isinstance(size, str) and size in rigid)


def _axes(example: Example) -> list[tuple[int, int]]:
    """Return the axis and the rank for each of the sizes that belong to tensors."""
    return [(axis, rank) for rank, _ in tensor_types(from_json(example.arguments)) for axis in range(rank)]


def _pairs(example: Example) -> set[int]:
    """Return the last axes of a table of rotations. If a head is only rotated in part, no guard fixes their number."""
    ends = (at for at, (axis, rank) in enumerate(_axes(example)) if axis == rank - 1 > 2 and example.sizes[at] == 2)
    return {at - back for at in ends for back in range(3 if _axes(example)[at][1] > 4 else 1)}


def _widths(example: Example, block: nn.Module) -> set[int]:
    """Return last axes that hold whole rows of a wide layer. Fixed at once, they spare a second trace."""
    widths = {width for layer in block.modules() if (width := getattr(layer, "in_features", 0)) >= _WIDE}
    ends = (at for at, (axis, rank) in enumerate(_axes(example)) if axis == rank - 1 in (1, 2))
    return {at for at in ends if any(example.sizes[at] % width == 0 for width in widths)}


def _with_a_batch(example: Example) -> Example:
    leading = {at for at, (axis, rank) in enumerate(_axes(example)) if axis == 0 < rank - 1}
    if example.sizes[0] != 1:
        return example
    return replace(
        example, sizes=tuple(max(size, 2) if at in leading else size for at, size in enumerate(example.sizes))
    )
