"""The tactics for INT8: our products, in Inductor's plans or among our kernels, and the host's attention."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..cuda.timing import best_ms
from ..kernels.int8_operators import triton_multiplies_int8
from ..models.family import Family
from ..store.manifest import ATTENTION, Choice, Shapes, Spec
from ..weights.formats import INT8, Kitchen, formats_in
from . import inductor
from .tactic import Kernel, Tactic


def _has_int8(spec: Spec, family: Family, choice: Choice, device: torch.device) -> bool:
    if choice.part == ATTENTION or INT8 not in formats_in(spec.architecture):
        return False
    return triton_multiplies_int8(device) and (family.block_by_block or bool(family.part(choice.part).narrowed))


def _suits(spec: Spec, family: Family, choice: Choice, device: torch.device) -> bool:
    """A transformer's plans take any size, and a UNet's only one."""
    wanted = _has_int8(spec, family, choice, device) and choice.exact != family.block_by_block
    return wanted and inductor.suits(spec, family, choice, device)


def _suits_toolkit(spec: Spec, family: Family, choice: Choice, device: torch.device) -> bool:
    return _has_int8(spec, family, choice, device) and not family.block_by_block


def _toolkit(copies: Any, keep: Any) -> Any:
    from ..kernels.toolkit import Int8Toolkit

    return Int8Toolkit()


def fastest_tiles(run: Callable[[], Any], device: torch.device) -> bytes:
    """For each shape of weight that `run` multiplies with."""
    from ..kernels.int8_products import picking

    def pick(shape: str, tiles: list[Any], product: Callable[[Any], Any]) -> Any:
        if shape not in found:
            found[shape] = min(tiles, key=lambda tile: best_ms([functools.partial(product, tile)], device))
        return found[shape]

    found: dict[str, Any] = {}
    with picking(pick):
        run()
    return json.dumps(found).encode()


class TiledPlan(inductor.LoadedPlan):
    def __init__(self, plan: bytes, cache: bytes | None, device: torch.device) -> None:
        super().__init__(plan, None, device)
        self._tiles = json.loads(cache or b"{}")

    def kernel(self, shapes: Shapes) -> Kernel:
        from ..kernels.int8_products import picking

        def run(operands: Sequence[Tensor]) -> Sequence[Tensor]:
            with picking(self._pick):
                return plain(operands)

        plain = super().kernel(shapes)
        return run if self._tiles else plain

    def _pick(self, shape: str, tiles: list[Any], product: Any) -> Any:
        """For a number of rows that was not timed, that of the other."""
        alike = (tile for name, tile in self._tiles.items() if name.split()[0] == shape.split()[0])
        wanted = self._tiles.get(shape) or next(alike, None)
        return next((tile for tile in tiles if list(tile) == wanted), tiles[0])


def _suits_attention(spec: Spec, family: Family, choice: Choice, device: torch.device) -> bool:
    wanted = spec.precision == INT8.precision and choice.part == ATTENTION
    return wanted and hasattr(Kitchen.code, "int8_attention")


def _attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    size = q.shape[-1] // heads
    split = (x.unflatten(-1, (-1, size)).transpose(1, 2) for x in (q, k, v))
    return Kitchen.code.int8_attention(*split).transpose(1, 2).flatten(2)


_compile = functools.partial(inductor.compile_part, own_int8=True)
TACTICS = (
    Tactic("inductor_int8", _suits, compile=_compile, load=TiledPlan, tune=fastest_tiles, leaks=True),
    Tactic("triton_int8", _suits_toolkit, toolkit=_toolkit),
    Tactic("int8_attention", _suits_attention, attend=_attend, precision=INT8.precision),
)
