"""From one call of a block to a program that takes as many other sizes as it can."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from torch import nn

from ..core.errors import NotCovered
from ..core.host import Host
from ..core.open_sizes import bind
from ..models.transformer.arguments import from_json, tensor_types
from ..models.transformer.program import TOO_LARGE, Program
from ..store.manifest import Example
from .cut import cut
from .ranges import rigid_symbols, with_ranges
from .recorder import Recorder, Untraceable

_MAX_UNTRACEABLE = 8


def program_for(block: nn.Module, example: Example, host: Host, bounded: bool) -> Program:
    """Raises NotCovered. With `bounded`, each size gets a range, for backends that need one."""
    layers: list[str] = []
    while True:
        try:
            program = _traced(block, example, layers, host, _pairs(example))
            break
        except Untraceable as error:
            if error.layer in (None, *layers, *example.layers) or len(layers) == _MAX_UNTRACEABLE:
                raise
            layers = [*(path for path in layers if not path.startswith(f"{error.layer}.")), str(error.layer)]
    rigid = rigid_symbols(program)
    fixed = {at for at, size in enumerate(program.sizes[: len(example.sizes)]) if _is_fixed(size, rigid)}
    # A batch of one would be fixed in the trace. What call-outs give for another batch is not known.
    lifted = example if example.results else _with_a_batch(example)
    for tried in dict.fromkeys([lifted, example] if rigid else [lifted] * (lifted != example)):
        with suppress(NotCovered):
            other = _traced(block, tried, layers, host, {at for at in fixed if example.sizes[at] > 1})
            other = replace(other, example=other.example | bind(other.sizes, example.sizes))
            if other.solve(example.sizes) is not None:
                program = other
                break
    if program.solve(example.sizes) is None:
        raise NotCovered(TOO_LARGE)
    return with_ranges(program) if bounded else program


def _traced(block: nn.Module, example: Example, layers: list[str], host: Host, fixed: Collection[int]) -> Program:
    recorder = Recorder(block, example, layers, host)
    recorder.record(fixed)
    return cut(block, recorder)


def _is_fixed(size: object, rigid: set[str]) -> bool:
    return isinstance(size, int) or (isinstance(size, str) and size in rigid)


def _axes(example: Example) -> list[tuple[int, int]]:
    """For each of the sizes that belong to tensors, its axis and their rank."""
    return [(axis, rank) for rank, _ in tensor_types(from_json(example.arguments)) for axis in range(rank)]


def _pairs(example: Example) -> set[int]:
    """The last axes of a table of rotations."""
    return {at for at, (axis, rank) in enumerate(_axes(example)) if axis == rank - 1 > 2 and example.sizes[at] == 2}


def _with_a_batch(example: Example) -> Example:
    leading = {at for at, (axis, rank) in enumerate(_axes(example)) if axis == 0 < rank - 1}
    if example.sizes[0] != 1:
        return example
    return replace(
        example, sizes=tuple(max(size, 2) if at in leading else size for at, size in enumerate(example.sizes))
    )
