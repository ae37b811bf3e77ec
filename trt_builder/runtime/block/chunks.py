"""Running a part on some tokens at a time, so that a long video's feed-forward layer is never in memory whole.

A large image's convolutions run in the same way, on strips of rows.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ...backends.tactic import shapes_of
from ...core.lru import keep_recent
from ...core.open_sizes import Symbols, bind, shape_under
from ...graph.block import BlockGraph
from ...graph.call_outs import OPERATOR
from ...graph.part import TracedPart
from ...graph.token_wise import TokenAxes
from ..dispatch import Dispatch

MAX_BYTES = 512 << 20
"""By which a product may be larger than its part's results. Chunks of this size still fill the largest card."""
STRIP_BYTES = 64 << 20
_ROWS, _MAX_SOLVED, _FEWEST_STRIPS = 128, 256, 5
_solved: dict[Hashable, "Chunks | None"] = {}
_WIDEST = 16
"""No product is so many times as large as its part's largest input."""


class Chunks(NamedTuple):
    axes: TokenAxes
    count: int  # type: ignore[assignment]
    """Of the tokens, or of the frames that they are in."""
    length: int
    """So many of those are taken at a time."""

    @property
    def window(self) -> int:
        """How many a chunk has with its halo. At either end it moves inwards, so that all have one shape."""
        return self.length + 2 * self.axes.halo

    def of(self, tensors: Sequence[Tensor], axes: Sequence[int | None], start: int) -> list[Tensor]:
        return [_cut(x, axis, self.count, start, self.window) for x, axis in zip(tensors, axes, strict=True)]

    def run(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        results, axes = list[Tensor](), self.axes
        for start in range(0, self.count, self.length):
            first = max(0, min(start - axes.halo, self.count - self.window))
            some, new = function(*self.of(inputs, axes.inputs, first)), min(self.length, self.count - start)
            results = results or list(map(self._whole, some, axes.outputs))
            for at, axis in enumerate(axes.outputs):
                _cut(results[at], axis, self.count, start, new).copy_(
                    _cut(some[at], axis, self.window, start - first, new)
                )
            del some
        return results

    def _whole(self, chunk: Tensor, axis: int | None) -> Tensor:
        sizes = enumerate(chunk.shape)
        return chunk.new_empty([size // self.window * self.count if at == axis else size for at, size in sizes])


def _cut(x: Tensor, axis: int | None, count: int, start: int, length: int) -> Tensor:
    """Return some of the `count` tokens along an axis."""
    return x if axis is None else x.narrow(axis, start * (each := x.shape[axis] // count), length * each)


def chunks_for(part: TracedPart, shapes: Sequence[Sequence[int]]) -> Chunks | None:
    """Return the chunks in which to run a part, or None to run it whole."""
    if (key := (part.text, MAX_BYTES, STRIP_BYTES, *map(tuple, shapes))) not in _solved:
        keep_recent(_solved, key, _solve(part, shapes), _MAX_SOLVED)
    return _solved[key]


def _solve(part: TracedPart, shapes: Sequence[Sequence[int]]) -> Chunks | None:
    symbols = bind([size for shape in part.shapes for size in shape], [size for shape in shapes for size in shape])
    for name, count in sorted(symbols.items(), key=lambda item: -item[1]):
        if axes := part.token_axes(name):
            chunks = Chunks(axes, count, _length(axes, count, symbols, shapes))
            if chunks.window < count:
                return chunks
    return None


def _length(axes: TokenAxes, count: int, symbols: Symbols, shapes: Sequence[Sequence[int]]) -> int:
    if (spared := axes.bytes_spared(symbols)) > MAX_BYTES:
        step = _ROWS if count > 4 * _ROWS else 1
        return math.ceil(count / math.ceil(spared / MAX_BYTES) / step) * step
    strips = math.ceil(axes.largest_image(symbols) / STRIP_BYTES)
    are_views = all(math.prod(shape[: axis or 0]) == 1 for shape, axis in zip(shapes, axes.inputs, strict=True))
    # A strip of several frames would be copied first. Thin ones would be mostly halo.
    return max(math.ceil(count / strips), 8 * axes.halo) if are_views and strips >= _FEWEST_STRIPS else count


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
