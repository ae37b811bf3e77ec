"""Fitting an exported graph to the input ranges of one plan."""

import onnx

from .plan import InputRanges


def specialise(graph: bytes, ranges: InputRanges) -> bytes:
    """Fix each axis that does not vary, so that the backend can fold the shape arithmetic on it."""
    model = onnx.load_model_from_string(graph)
    for index, (value, low, high) in enumerate(zip(model.graph.input, ranges.low, ranges.high, strict=False)):
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if low[axis] == high[axis]:
                dim.dim_value = low[axis]
            elif not dim.dim_param.isidentifier():
                dim.dim_param = f"axis{index}_{axis}"
    del model.graph.value_info[:]
    for output in model.graph.output:
        for dim in output.type.tensor_type.shape.dim:
            dim.ClearField("dim_param")
    return model.SerializeToString()
