"""Tile sizes for Inductor's kernels. Without timing any, its own take up to four times as long for a norm."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch._inductor.choices import InductorChoices
from torch._inductor.codegen.triton import FixedTritonConfig, TritonKernel
from torch._inductor.virtualized import V

_ROWS = range(32, 16385)
_WARP, _MAX_WARPS = 32, 16
# The elements of a tile, and those of each thread. Loads that skip about, as in a rotation, want more threads.
ROW_TILE, GATHERING_ROW_TILE = (1024, 16), (1024, 8)
GATHERING_TILE = 512, 4


class _Tiles(InductorChoices):
    def triton_kernel_kwargs(self, kernel_cls: Any, features: Any, groups: Any, kernel_kwargs: Any) -> Any:
        axes = list(groups[0])
        if kernel_cls is not TritonKernel or features.contains_op("scan") or features.contains_op("sort"):
            return kernel_kwargs
        gathers = any(_gathers(read) for node in features.scheduler_nodes() for read in node.read_writes.reads)
        if axes == ["x", "r0_"] and features.is_reduction() and _reduces_rows(features):
            (tile, each), row = GATHERING_ROW_TILE if gathers else ROW_TILE, _rounded_up(features.reduction_numel)
            whole_rows = {"override_persistent_reduction": True, "override_cooperative_reduction": False}
            return kernel_kwargs | whole_rows | _fixed(max(1, tile // row), max(tile, row) // each)
        if axes[0] == "x" and not features.is_reduction() and gathers:
            return kernel_kwargs | _fixed(GATHERING_TILE[0], GATHERING_TILE[0] // GATHERING_TILE[1])
        return kernel_kwargs


@contextmanager
def own_tiles() -> Iterator[None]:
    # With one row to a tile Inductor would drop the rows' axis, and then fail on code that reads a row's number.
    with V.set_choices_handler(_Tiles()), mock.patch.object(TritonKernel, "want_no_x_dim", lambda kernel: False):
        yield


def _fixed(rows: int, threads: int) -> dict[str, Any]:
    return {"fixed_config": FixedTritonConfig({"XBLOCK": rows, "num_warps": min(_MAX_WARPS, threads // _WARP)})}


def _rounded_up(length: Any) -> int:
    return 1 << (int(length) - 1).bit_length()


def _reduces_rows(features: Any) -> bool:
    """Of a fixed length that fits in registers, and each in one piece in memory."""
    length = features.reduction_numel
    if not (length.is_Integer and int(length) in _ROWS):
        return False
    reads = (read for node in features.reduction_nodes() for read in node.read_writes.reads)
    return any(_run_of(read) % length == 0 != _run_of(read) for read in reads)


def _run_of(read: Any) -> Any:
    """How many neighbouring elements its innermost loop reads."""
    names = getattr(read, "var_names", ())
    return read.size[-1] if names and read.index.coeff(names[-1]) == 1 else 0


def _gathers(read: Any) -> bool:
    """Whether its innermost loop is too short for a vector load, or takes every second element."""
    names = getattr(read, "var_names", ())
    return bool(names) and (read.size[-1] == 2 or read.index.coeff(names[-1]) in (2, 4))
