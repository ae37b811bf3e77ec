"""Operators that depend on the trace's strides into ones that do not. A part's inputs are laid out anew."""

from torch import fx

from .rewriting import aten, call_before, calls_of, replace, shape_of


def ignore_strides(module: fx.GraphModule) -> None:
    for view in calls_of(module, aten.view.default, aten._unsafe_view.default):
        view.target = aten.reshape.default
    for copy in calls_of(module, aten.copy.default):
        converted = call_before(copy, aten._to_copy.default, copy.args[1], dtype=copy.meta["dtype"])
        converted.meta["shape"] = shape_of(copy.args[1])
        expanded = call_before(copy, aten.expand.default, converted, shape_of(copy))
        replace(copy, call_before(copy, aten.clone.default, expanded))
