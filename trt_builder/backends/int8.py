"""The tactics for 8-bit weights: our products, in Inductor's plans or among our kernels."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..cuda.timing import Timer, race
from ..graph.part import Part
from ..kernels.int8_operators import triton_multiplies_int8
from ..store.manifest import Choice, Shapes, Spec
from ..weights.formats import INT8, Fp8, formats_in
from . import INDUCTOR_FP8, INDUCTOR_INT8, inductor
from .tactic import Kernel, Tactic


def _has_int8(spec: Spec, part: Part | None, device: torch.device) -> bool:
    if part is None or INT8 not in formats_in(spec.architecture):
        return False
    return triton_multiplies_int8(device) and (spec.traced or bool(part.narrowed))


def _suits(spec: Spec, part: Part | None, choice: Choice, device: torch.device) -> bool:
    """Take a traced part at open sizes, and a UNet's at its exact shapes."""
    return _has_int8(spec, part, device) and choice.exact != spec.traced and inductor.suits(spec, part, choice, device)


def _suits_fp8(spec: Spec, part: Part | None, choice: Choice, device: torch.device) -> bool:
    """Take a traced part at open sizes, if the host multiplies some of its layers in FP8."""
    if part is None or choice.exact or not (spec.traced and triton_multiplies_int8(device)):
        return False
    stored = (each for each in spec.architecture.config.get("storage", ()) if choice.block in each["blocks"])
    weights = ((each["dtypes"], f"{path}.weight") for each in stored for path, on in each["fp8_inputs"].items() if on)
    rounds = any(name in part.layers and dtypes[name] in Fp8.dtypes for dtypes, name in weights)
    return rounds and inductor.suits(spec, part, choice, device)


def _suits_toolkit(spec: Spec, part: Part | None, choice: Choice, device: torch.device) -> bool:
    return _has_int8(spec, part, device) and not spec.traced


def _toolkit(copies: Any, keep: Any) -> Any:
    from ..kernels.toolkit import Int8Toolkit

    return Int8Toolkit()


def fastest_tiles(run: Callable[[], Any], device: torch.device) -> bytes:
    """Return the fastest tile for each shape of weight that `run` multiplies with, as JSON."""
    from ..kernels.int8_products import picking

    def pick(shape: str, tiles: list[Any], product: Callable[[Any], Any]) -> Any:
        if shape not in found:
            times, _ = race([Timer([functools.partial(product, tile)], device) for tile in tiles])
            found[shape] = tiles[times.index(min(times))]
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
        """Return the tuned tile for this weight. An untimed row count reuses any timed one's tile."""
        alike = (tile for name, tile in self._tiles.items() if name.split()[0] == shape.split()[0])
        wanted = self._tiles.get(shape) or next(alike, None)
        return next((tile for tile in tiles if list(tile) == wanted), tiles[0])


_compile = functools.partial(inductor.compile_part, quick_gelu=True)
TACTICS = (
    Tactic(INDUCTOR_INT8, _suits, compile=_compile, load=TiledPlan, tune=fastest_tiles, leaks=True),
    Tactic(INDUCTOR_FP8, _suits_fp8, compile=inductor.compile_part, load=TiledPlan, tune=fastest_tiles, leaks=True),
    Tactic("triton_int8", _suits_toolkit, toolkit=_toolkit),
)
