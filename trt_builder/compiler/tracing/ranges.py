"""How far a trace's sizes can move from those of its example, found by trying its guards."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from ...core.open_sizes import Expression, Symbols, holds, shape_under, symbols_in
from ...graph.block import SizeGuards

# A range is at least this many doublings wide. Short sizes, such as a prompt's, go on up to `_AMPLE`.
_DOUBLINGS, _BATCH_DOUBLINGS, _AMPLE = 4, 3, 4096
_MAX_TRIES = 200
_SMALL, _LEAST_HALVED = 64, 16

Move = frozenset[str]
"""Symbols that can be doubled together."""


def rigid_symbols(traced: SizeGuards) -> set[str]:
    """Return the symbols that can have no other value, such as a head's width. Kernels gain from knowing them."""
    own, moving = traced.example, {name for move in _moves(traced) for name in move}
    steps = ((name, own | {name: own[name] + step}) for name in own for step in (-1, 1))
    return own.keys() - moving - {name for name, moved in steps if _all_hold(traced.guards, moved)}


def with_ranges(traced: SizeGuards) -> SizeGuards:
    guards, moves, low, high = traced.constraints.guards, _moves(traced), traced.example, traced.example
    for count in range(_AMPLE.bit_length()):
        for move in moves:
            is_batch = isinstance(traced.sizes[0], str) and traced.sizes[0] in move and len(moves) > 1
            short = not is_batch and max(high[name] for name in move) < _AMPLE
            if (short or count < (_BATCH_DOUBLINGS if is_batch else _DOUBLINGS)) and _all_hold(
                guards, doubled := _doubled(high, move)
            ):
                high = doubled
    for _ in low:
        for move in moves:
            while all(low[x] % 2 == 0 for x in move) and _all_hold(
                guards, half := low | {x: low[x] // 2 for x in move}
            ):
                low = half
        for name in low:
            smaller = (low | {name: size} for size in range(1, min(low[name], _SMALL)))
            low = next((each for each in smaller if _all_hold(guards, each)), low)
    bounds = [bound for name in low for bound in (["LessThan", low[name], name], ["LessThan", name, high[name]])]
    return replace(traced, limits=(*traced.limits, *bounds), low=low, high=high)


def with_smaller_example(traced: SizeGuards, shapes: Sequence[Sequence[Expression]], elements: int) -> SizeGuards:
    """Halve the example's longest axes until no shape has more than `elements`, as far as the guards allow."""
    sizes, moves = traced.example, _moves(traced)
    while moves and max((math.prod(shape_under(shape, sizes)) for shape in shapes), default=0) > elements:
        move = max(moves, key=lambda move: min(sizes[name] for name in move))
        least = min(sizes[name] for name in move)
        half = sizes | {name: least // 4 * 2 * round(sizes[name] / least) for name in move}
        if least >= _LEAST_HALVED and _all_hold(traced.constraints.guards, half):
            sizes = half
        else:
            moves.remove(move)
    return replace(traced, example=sizes)


def _moves(traced: SizeGuards) -> list[Move]:
    return list(dict.fromkeys(filter(None, (_smallest_move(traced, name) for name in traced.example))))


def _smallest_move(traced: SizeGuards, name: str) -> Move | None:
    """Return the fewest symbols that must double with one. A broken guard shows which may have to follow."""
    pending = deque([frozenset([name])])
    for _ in range(_MAX_TRIES):
        if not pending:
            break
        doubled = _doubled(traced.example, move := pending.pop())
        broken = next((guard for guard in traced.guards if not holds(guard, doubled)), None)
        if broken is None:
            return move
        pending.extend(move | {other} for other in sorted(set(symbols_in(broken)) - move))
    return None


def _doubled(symbols: Symbols, move: Move) -> Symbols:
    return symbols | {name: 2 * symbols[name] for name in move}


def _all_hold(guards: Sequence[Expression], symbols: Symbols) -> bool:
    return all(holds(guard, symbols) for guard in guards)
