"""Running a part on some tokens at a time, so that a long video's feed-forward layer is never in memory whole."""

import functools
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from ...backends.tactic import shapes_of
from ...core.open_sizes import bind, shape_under
from ...graph.block import BlockGraph
from ...graph.part import TracedPart
from ...graph.token_wise import TokenAxes
from ..dispatch import Dispatch

MAX_BYTES = 512 << 20
"""By which a product may be larger than its part's results. Chunks of this size still fill the largest card."""
_ROWS = 128
_WIDEST = 16
"""No product is so many times as large as its part's largest input."""


def chunking(part: TracedPart, shapes: Sequence[Sequence[int]]) -> tuple[TokenAxes, int, int] | None:
    """Return the axes of the tokens, their number, and how many to take at a time. None is all at once."""
    symbols = bind([size for shape in part.shapes for size in shape], [size for shape in shapes for size in shape])
    name = max(symbols, key=symbols.__getitem__, default="")
    if not name or (axes := part.token_axes(name)) is None or (spared := axes.bytes_spared(symbols)) <= MAX_BYTES:
        return None
    count = -(-spared // MAX_BYTES)
    length = -(-symbols[name] // (count * _ROWS)) * _ROWS
    return (axes, symbols[name], length) if length < symbols[name] else None


def shortening(graph: BlockGraph, sizes: tuple[int, ...], numbers: Sequence[int]) -> tuple[int, int] | None:
    """For a call that runs in chunks, return its tokens, and fewer with which the graph holds and runs whole."""
    symbols, tokens = graph.solve(sizes), max(sizes)
    if any(not call.heads for call in graph.calls):
        return None
    parts = ((step.what, [shape_under(x, symbols) for x in step.shapes]) for step in graph.steps)
    found = (chunking(part, shapes) for part, shapes in parts if isinstance(part, TracedPart))
    if not (lengths := [length for _, count, length in filter(None, found) if count == tokens]):
        return None
    fewer = max([min(lengths) // 2, *(each + _ROWS for each in numbers if each < tokens)])
    holds = fewer < tokens and graph.sizes.solve(tuple(fewer if each == tokens else each for each in sizes)) is not None
    return (tokens, fewer) if holds and fewer <= min(lengths) else None


def by_chunk(dispatch: Dispatch, part: TracedPart, block: nn.Module, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run a part, in chunks if it is large and its plan takes those."""
    run = functools.partial(dispatch.part, part, block)
    if (
        inputs
        and max(each.nbytes for each in inputs) > MAX_BYTES // _WIDEST
        and (found := chunking(part, shapes_of(inputs)))
    ):
        axes, _, length = found
        if dispatch.engine.choice(dispatch.kinds[block], part.name, shapes_of(_chunk(inputs, axes, 0, length))):
            return in_chunks(run, inputs, *found)
    return run(*inputs)


def in_chunks(
    run: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], axes: TokenAxes, tokens: int, length: int
) -> list[Tensor]:
    results: list[Tensor] = []
    for start in range(0, tokens, length):
        start = min(start, tokens - length)  # The last chunk overlaps, so that all have one shape.
        some = run(*_chunk(inputs, axes, start, length))
        pairs = list(zip(some, axes.outputs, strict=True))
        results = results or [
            x if axis is None else x.new_empty(*x.shape[:axis], tokens, *x.shape[axis + 1 :]) for x, axis in pairs
        ]
        for result, (x, axis) in zip(results, pairs, strict=True):
            if axis is not None:
                result.narrow(axis, start, length).copy_(x)
        del some, pairs, x
    return results


def _chunk(inputs: Sequence[Tensor], axes: TokenAxes, start: int, length: int) -> list[Tensor]:
    return [x if axis is None else x.narrow(axis, start, length) for x, axis in zip(inputs, axes.inputs, strict=True)]
