"""Fitting an exported graph to the input ranges of one plan, and to what runs it."""

import onnx

from .tactic import InputRanges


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


def has_float16(graph: bytes) -> bool:
    inputs = onnx.load_model_from_string(graph).graph.input
    return any(value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16 for value in inputs)


def missing_on_turing(graph: bytes) -> str | None:
    """Return what TensorRT-RTX builds for such a card all the same, and then cannot run."""
    model = onnx.load_model_from_string(graph)
    types = _types(model)
    for node in model.graph.node:
        operands = [types[name] for name in node.input if name in types]
        if node.op_type in ("MatMul", "Gemm", "Einsum") and onnx.TensorProto.FLOAT in (x.elem_type for x in operands):
            return "products in float32"
        if node.op_type in ("Conv", "ConvTranspose") and any(len(x.shape.dim) == 5 for x in operands):
            return "3D convolutions"
    return None


def for_classic(graph: bytes) -> bytes:
    """Adapt a graph to TensorRT 10.1, which needs the size of each kernel and has no norm in bfloat16."""
    model = onnx.load_model_from_string(graph)
    types = _types(model)
    nodes: list[onnx.NodeProto] = []
    for node in model.graph.node:
        if node.op_type == "Conv" and all(each.name != "kernel_shape" for each in node.attribute):
            sides = [dim.dim_value for dim in types[node.input[1]].shape.dim[2:]]
            node.attribute.append(onnx.helper.make_attribute("kernel_shape", sides))
        narrow = node.op_type == "InstanceNormalization" and types[node.input[0]].elem_type == onnx.TensorProto.BFLOAT16
        nodes += _in_float32(node) if narrow else [node]
    changed = onnx.GraphProto(node=nodes)
    model.graph.ClearField("node")
    model.graph.MergeFrom(changed)
    return model.SerializeToString()


def _types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto.Tensor]:
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    return {value.name: value.type.tensor_type for value in (*inferred.input, *inferred.value_info, *inferred.output)}


def _in_float32(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    def cast(source: str, target: str, dtype: int) -> onnx.NodeProto:
        return onnx.helper.make_node("Cast", [source], [target], to=dtype)

    result = node.output[0]
    before = [cast(name, f"{result}_wide{at}", onnx.TensorProto.FLOAT) for at, name in enumerate(node.input)]
    node.input[:], node.output[0] = [each.output[0] for each in before], f"{result}_wide"
    return [*before, node, cast(node.output[0], result, onnx.TensorProto.BFLOAT16)]
