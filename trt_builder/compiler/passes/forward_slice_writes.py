"""A read of a slice that was written in place gets what was written, so the whole tensor need never be put together."""

from typing import Any

from torch import fx

from .rewriting import aten, calls_of, is_call, replace, shape_of


def forward_slice_writes(module: fx.GraphModule) -> None:
    for read in (node for node in calls_of(module, aten.slice.Tensor) if len(node.args) == 4):
        while is_call(write := read.args[0], aten.slice_scatter.default) and len(write.args) == 5:
            (before, written, axis, *bounds), rank = write.args, len(shape_of(write))
            if axis % rank != read.args[1] % rank:
                break
            if bounds == list(read.args[2:]):
                replace(read, written)
                break
            if not _are_apart(*bounds, *read.args[2:]):
                break
            read.update_arg(0, before)


def _are_apart(*bounds: Any) -> bool:
    first, last, start, end = bounds
    return all(type(each) is int and each >= 0 for each in bounds) and (end <= first or last <= start)
