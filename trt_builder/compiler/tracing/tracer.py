"""From one call of a block to a program that takes as many other sizes as it can."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from torch import nn

from ...core.errors import NotCovered
from ...core.host import Host
from ...core.open_sizes import bind
from ...graph.block import TOO_LARGE, Program
from ...graph.signature import from_json, tensor_types
from ...models.traced import TracedFamily
from ...store.manifest import Example
from ..partition import cut
from .ranges import rigid_symbols, with_ranges, with_smaller_example
from .reads import Reads
from .recorder import Recorder, Untraceable

_MAX_UNTRACEABLE = 8
_WIDE = 1024


def program_for(
    block: nn.Module, example: Example, family: TracedFamily, host: Host, bounded: bool, reads: Reads
) -> Program:
    """Raises NotCovered. With `bounded`, each size gets a range, for backends that need one."""
    layers: dict[str, str] = {}
    closed = _closed_axes(example, family)

    def traced(call: Example, fixed: Collection[int]) -> Program:
        recorder = Recorder(block, call, layers, host, reads)
        recorder.record(family.traced, {*fixed, *closed})
        return _without_ones(cut(block, recorder)) if closed else cut(block, recorder)

    # A batch of one would be fixed in the trace. What call-outs give for another batch is not known.
    lifted = example if example.results or closed else _with_a_batch(example)
    while True:
        program = None
        if lifted != example:
            with suppress(NotCovered):
                program = _taking(example, lifted, block, traced)
        try:
            program = program or _taking(example, example, block, traced)
            break
        except Untraceable as error:
            if error.layer in (None, *layers, *example.layers) or len(layers) == _MAX_UNTRACEABLE:
                raise
            layers = {path: cause for path, cause in layers.items() if not path.startswith(f"{error.layer}.")}
            layers[str(error.layer)] = str(error)
    if program is None:
        raise NotCovered(TOO_LARGE)
    program = with_ranges(program) if bounded else program
    return with_smaller_example(program, family.example_elements) if family.example_elements else program


def _taking(
    example: Example, call: Example, block: nn.Module, traced: Callable[[Example, Collection[int]], Program]
) -> Program | None:
    """The program from `call`, if it takes `example` too."""
    programs = [first := traced(call, _pairs(call) | _widths(call, block))]
    if rigid := rigid_symbols(first):
        fixed = {at for at, size in enumerate(first.sizes[: len(call.sizes)]) if _is_fixed(size, rigid)}
        with suppress(NotCovered):
            programs.insert(0, traced(call, fixed))
    moved = (replace(each, example=each.example | bind(each.sizes, example.sizes)) for each in programs)
    return next((each for each in moved if each.solve(example.sizes) is not None), None)


def _closed_axes(example: Example, family: TracedFamily) -> set[int]:
    ranks = enumerate(rank for rank, _ in tensor_types(from_json(example.arguments)))
    axes = [(axis, family.open_axes(place)) for place, rank in ranks for axis in range(rank)]
    return {at for at, (axis, opened) in enumerate(axes) if opened is not None and axis not in opened}


def _without_ones(program: Program) -> Program:
    """Code that slices frames off a chunk means another thing at such a length."""
    least = (["GreaterThan", name, 2] for name in program.example)
    return replace(program, guards=(*program.guards, *program.assumptions, *least), assumptions=())


def _is_fixed(size: object, rigid: set[str]) -> bool:
    return isinstance(size, int) or (isinstance(size, str) and size in rigid)


def _axes(example: Example) -> list[tuple[int, int]]:
    """For each of the sizes that belong to tensors, its axis and their rank."""
    return [(axis, rank) for rank, _ in tensor_types(from_json(example.arguments)) for axis in range(rank)]


def _pairs(example: Example) -> set[int]:
    """The last axes of a table of rotations. If a head is only rotated in part, no guard fixes their number."""
    ends = (at for at, (axis, rank) in enumerate(_axes(example)) if axis == rank - 1 > 2 and example.sizes[at] == 2)
    return {at - back for at in ends for back in range(3 if _axes(example)[at][1] > 4 else 1)}


def _widths(example: Example, block: nn.Module) -> set[int]:
    """Last axes that hold whole rows of a wide layer. Fixed at once, they spare a second trace."""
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
