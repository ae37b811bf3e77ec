"""Tile sizes for Inductor's kernels. Without timing any, its own take up to four times as long for a norm.

They come from a sweep over the parts of six transformers on an H200.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import sympy
from torch._inductor import tiling_utils
from torch._inductor.choices import InductorChoices
from torch._inductor.codegen import triton as codegen
from torch._inductor.codegen.triton_utils import signature_to_meta
from torch._inductor.virtualized import V

from .inductor_rotation import is_rotation
from .rotation_tiles import SQUARE, warps_for

_TILE, _LEAST_ROW = 512, 32
_LONGEST_IN_REGISTERS = 16384


class _Tiles(InductorChoices):
    def triton_kernel_kwargs(self, kernel_cls: Any, features: Any, groups: Any, kernel_kwargs: Any) -> Any:
        plain = kernel_cls is codegen.TritonKernel and not any(map(features.contains_op, ("scan", "sort")))
        if not (plain and list(groups[0]) in (["x"], ["x", "r0_"]) and (tile := _tile_for(features))):
            return kernel_kwargs
        how = {"override_persistent_reduction": "R0_BLOCK" not in tile, "override_cooperative_reduction": False}
        return (
            kernel_kwargs | (how if features.is_reduction() else {}) | {"fixed_config": codegen.FixedTritonConfig(tile)}
        )


@contextmanager
def own_tiles() -> Iterator[None]:
    narrow_sizes = mock.patch.object(codegen, "signature_to_meta", _with_narrow_sizes)
    usual = getattr(codegen.TritonSymbols, "get_block_shape", None)
    shapes = mock.patch.object(codegen.TritonSymbols, "get_block_shape", partial(_block_shape, usual), create=True)
    accesses = partial(_accesses, tiling_utils.extract_normalized_read_writes)
    coalescing = mock.patch.object(tiling_utils, "extract_normalized_read_writes", accesses)
    with V.set_choices_handler(_Tiles()), narrow_sizes, shapes, coalescing:
        yield


def _accesses(usual: Any, node: Any) -> Any:
    """Return a kernel's accesses, or None for Inductor's plain tiling.

    PyTorch 2.11 compares open sizes as they are written, and fails on one that is a sum, such as text and image tokens.
    """
    try:
        return usual(node)
    except AssertionError:
        return None


def _block_shape(usual: Any, index: Any) -> Any:
    """Return an index's block shape. PyTorch 2.11 looks for an axis of rows even in a tile of one row."""
    nodes = V.kernel.range_tree_nodes  # type: ignore[attr-defined]
    return usual(sympy.Add(*(x for x in index.free_symbols if x not in nodes or nodes[x].root.tensor_dim is not None)))


def _with_narrow_sizes(*args: Any, size_dtype: Any, **kwargs: Any) -> dict[str, str]:
    """Hand open sizes over in 32 bits where a kernel indexes so. Each element divides by them."""
    types = signature_to_meta(*args, size_dtype=size_dtype, **kwargs)
    sizes = (name for name, own in types.items() if name.startswith("ks") and own == "i64")
    return types | dict.fromkeys(sizes, "i32") if size_dtype == "tl.int32" else types


def _tile_for(features: Any) -> dict[str, int] | None:
    """Return a kernel's tile. Loads that skip about, as in a rotation, want fewer elements for each thread."""
    if any(map(is_rotation, features.reduction_nodes())):
        return _rotation_tile(int(features.reduction_numel))
    gathers = any(_gathers(read) for node in features.scheduler_nodes() for read in node.read_writes.reads)
    if not features.is_reduction():
        return {"XBLOCK": _TILE // 2, "num_warps": 2} if gathers else None
    if not _reduces_rows(features):
        return None
    if (rows := _TILE >> (int(features.reduction_numel) - 1).bit_length()) > 1:
        return {"XBLOCK": rows if gathers else 2 * rows, "num_warps": 2}
    return {"XBLOCK": 1, "R0_BLOCK": _TILE, "num_warps": 4 if gathers else 2}


def _rotation_tile(length: int) -> dict[str, int]:
    """Return the tile for a rotation. A row that stays in registers is read once."""
    if length > _LONGEST_IN_REGISTERS:
        return {"XBLOCK": 1, "R0_BLOCK": 16 * SQUARE, "num_warps": warps_for(16 * SQUARE)}
    padded = 1 << (length - 1).bit_length()
    rows = max(1, 4 * SQUARE // padded)
    return {"XBLOCK": rows, "num_warps": warps_for(rows * padded)}


def _reduces_rows(features: Any) -> bool:
    """Tell whether a kernel reduces rows of a fixed length, each in one piece in memory."""
    length = features.reduction_numel
    if not (length.is_Integer and _LEAST_ROW <= length <= _LEAST_ROW * _TILE):
        return False
    runs = (_run_of(read) for node in features.reduction_nodes() for read in node.read_writes.reads)
    return any(run != 0 and run % length == 0 for run in runs)


def _run_of(read: Any) -> Any:
    """Return how many neighbouring elements its innermost loop reads."""
    names = getattr(read, "var_names", ())
    return read.size[-1] if names and read.index.coeff(names[-1]) == 1 else 0


def _gathers(read: Any) -> bool:
    """Tell whether its innermost loop is too short for a vector load, or skips elements."""
    names: Any = getattr(read, "var_names", ())
    return bool(names) and (read.size[-1] == 2 or read.index.coeff(names[-1]) in (2, 4))
