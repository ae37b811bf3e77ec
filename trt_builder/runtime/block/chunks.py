"""Running a part on some tokens at a time, so that a long video's feed-forward layer is never in memory whole."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ...backends.tactic import shapes_of
from ...core.lru import keep_recent
from ...core.open_sizes import bind, shape_under
from ...graph.block import BlockGraph
from ...graph.call_outs import OPERATOR
from ...graph.part import TracedPart
from ...graph.token_wise import TokenAxes
from ..dispatch import Dispatch

MAX_BYTES = 512 << 20
"""By which a product may be larger than its part's results. Chunks of this size still fill the largest card."""
_ROWS, _MAX_SOLVED = 128, 256
_solved: dict[Hashable, "Chunks | None"] = {}
_WIDEST = 16
"""No product is so many times as large as its part's largest input."""


class Chunks(NamedTuple):
    axes: TokenAxes
    count: int  # type: ignore[assignment]
    """Of the tokens, or of the frames that they are in."""
    length: int
    """So many of those are taken at a time."""

    def of(self, tensors: Sequence[Tensor], axes: Sequence[int | None], start: int) -> list[Tensor]:
        def narrowed(x: Tensor, axis: int) -> Tensor:
            return x.narrow(axis, start * (each := x.shape[axis] // self.count), self.length * each)

        return [x if axis is None else narrowed(x, axis) for x, axis in zip(tensors, axes, strict=True)]

    def run(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        results, axes = list[Tensor](), self.axes
        for start in range(0, self.count, self.length):
            start = min(start, self.count - self.length)  # The last chunk overlaps, so that all have one shape.
            some = function(*self.of(inputs, axes.inputs, start))
            results = results or list(map(self._whole, some, axes.outputs))
            for at, target in enumerate(self.of(results, axes.outputs, start)):
                target.copy_(some[at])
            del some
        return results

    def _whole(self, chunk: Tensor, axis: int | None) -> Tensor:
        sizes = enumerate(chunk.shape)
        return chunk.new_empty([size // self.length * self.count if at == axis else size for at, size in sizes])


def chunks_for(part: TracedPart, shapes: Sequence[Sequence[int]]) -> Chunks | None:
    """Return the chunks in which to run a part, or None to run it whole."""
    if (key := (part.text, MAX_BYTES, *map(tuple, shapes))) not in _solved:
        keep_recent(_solved, key, _solve(part, shapes), _MAX_SOLVED)
    return _solved[key]


def _solve(part: TracedPart, shapes: Sequence[Sequence[int]]) -> Chunks | None:
    symbols = bind([size for shape in part.shapes for size in shape], [size for shape in shapes for size in shape])
    for name, count in sorted(symbols.items(), key=lambda item: -item[1]):
        if (axes := part.token_axes(name)) and (spared := axes.bytes_spared(symbols)) > MAX_BYTES:
            step = _ROWS if count > 4 * _ROWS else 1
            if (length := math.ceil(count / math.ceil(spared / MAX_BYTES) / step) * step) < count:
                return Chunks(axes, count, length)
    return None


def by_chunk(dispatch: Dispatch, part: TracedPart, block: nn.Module, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run a part, in chunks if it is large and its plan takes those."""
    run = functools.partial(dispatch.part, part, block)
    if max(each.nbytes for each in inputs) > MAX_BYTES // _WIDEST and (chunks := chunks_for(part, shapes_of(inputs))):
        shapes = shapes_of(chunks.of(inputs, chunks.axes.inputs, 0))
        if dispatch.engine.choice(dispatch.kinds[block], part.name, shapes):
            return chunks.run(run, inputs)
    return run(*inputs)


def shorter_sizes(graph: BlockGraph, sizes: tuple[int, ...], numbers: Sequence[int]) -> tuple[int, ...] | None:
    """For a call that runs in chunks, return the sizes of a shorter one for which its graph holds too."""
    if not all(call.heads or call.target.startswith(OPERATOR) for call in graph.calls):  # Others may run only once.
        return None
    symbols = graph.solve(sizes)
    parts = ((step.what, [shape_under(x, symbols) for x in step.shapes]) for step in graph.steps)
    for chunks in filter(None, (chunks_for(part, shapes) for part, shapes in parts if isinstance(part, TracedPart))):
        # A number that counts tokens may be where the last segment starts.
        starts = (each + _ROWS for each in numbers if each + _ROWS < chunks.count)
        fewer = max(2, chunks.length // 2, *starts)
        for name in (name for name, value in symbols.items() if value == chunks.count > fewer):
            if graph.sizes.solve(shorter := shape_under(graph.sizes.sizes[: len(sizes)], symbols | {name: fewer})):
                return shorter
    return None
