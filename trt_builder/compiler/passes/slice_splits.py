"""A split into slices. Along an open axis ONNX would make a sequence of it, which TensorRT does not have."""

from torch import fx

from .rewriting import aten, call_before, calls_of, is_call, replace, shape_of


def slice_splits(module: fx.GraphModule) -> None:
    """Replace splits along an open axis, and those of a tensor that was written slice by slice."""
    for split in calls_of(module, aten.split.Tensor, aten.split_with_sizes.default):
        source, axis = split.args[0], split.args[2] if len(split.args) > 2 else 0
        if isinstance(shape_of(source)[axis], int) and not is_call(source, aten.slice_scatter.default):
            continue
        lengths = [shape[axis] for shape in split.meta["shapes"]]
        for piece in list(split.users):
            start, end = sum(lengths[: piece.args[1]]), sum(lengths[: piece.args[1] + 1])
            replace(piece, call_before(piece, aten.slice.Tensor, source, axis, start, end))
