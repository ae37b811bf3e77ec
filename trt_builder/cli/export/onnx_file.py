"""Writing one network. It is traced without its weights, which then go to disk one at a time."""

from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from ...backends.tactic import operand_name
from ...compiler.onnx_export import result_name, trace
from ...core.profiles import CallShape
from ...graph.part import with_weights
from .networks import Axes, Network

FILE, DATA_FILE = "model.onnx", "model.onnx_data"
# A protobuf ends at 2 GiB. This leaves room for the graph.
MAX_EMBEDDED_BYTES = 2_000_000_000
# Runtimes map external data from multiples of this.
_ALIGNMENT = 1 << 16
# No axis is 1, and no side halves evenly, so the UNet is traced on its path for sizes of any kind.
_TRACED = CallShape(batch=3, width=8 * 37, height=8 * 45, tokens=23)


class _Function(nn.Module):
    def __init__(self, network: Network, names: list[str]) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *operands: Tensor) -> tuple[Tensor, ...]:
        count = len(self.network.inputs)
        with with_weights(self.network.module, dict(zip(self.names, operands[count:], strict=True))):
            # Where one tensor is two outputs, each needs a name of its own.
            return tuple(output.clone() for output in self.network.call(*operands[:count]))


def write(network: Network, dtype: torch.dtype, folder: Path) -> None:
    """Write an ONNX file with external data. ONNX Runtime would hold embedded weights twice as it loads them."""
    weights: dict[str, Tensor] = dict(network.module.named_parameters())
    inputs = network.example(_TRACED, dtype).values()
    # Memory that is never written takes no RAM.
    operands = *inputs, *(torch.empty(weight.shape, dtype=dtype) for weight in weights.values())
    varying = [[at for at, axis in enumerate(axes) if isinstance(axis, str)] for axes in network.inputs.values()]
    model = trace(_Function(network, list(weights)), operands, varying)
    _name(model, network, list(weights))
    read = {name for node in model.graph.node for name in node.input}
    used = {name: weight for name, weight in weights.items() if name in read}
    for name, weight in used.items():
        tensor = onnx.numpy_helper.from_array(weight.detach().to(dtype).numpy(), name)
        if len(tensor.raw_data) >= 1024:
            _move_out(tensor, folder / DATA_FILE)
        model.graph.initializer.append(tensor)
    (folder / FILE).write_bytes(model.SerializeToString())


def embed_if_small(folder: Path) -> None:
    """Make one file of the two."""
    data = folder / DATA_FILE
    if not data.exists() or data.stat().st_size > MAX_EMBEDDED_BYTES:
        return
    model = onnx.load(folder / FILE, load_external_data=False)
    tensors = [tensor.SerializeToString() for tensor in model.graph.initializer]
    del model.graph.initializer[:]
    with (folder / FILE).open("wb") as file, data.open("rb") as source:
        file.write(model.SerializeToString())
        for tensor in map(onnx.load_tensor_from_string, tensors):
            if place := {entry.key: entry.value for entry in tensor.external_data}:
                source.seek(int(place["offset"]))
                tensor.raw_data = source.read(int(place["length"]))
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
            # Protobuf merges messages that follow one another, so the whole model is never in memory.
            file.write(onnx.ModelProto(graph=onnx.GraphProto(initializer=[tensor])).SerializeToString())
    data.unlink()


def _name(model: onnx.ModelProto, network: Network, weights: list[str]) -> None:
    graph = model.graph
    names = {operand_name(index): name for index, name in enumerate([*network.inputs, *weights])}
    names |= {result_name(index): name for index, name in enumerate(network.outputs)}
    taken = set(names.values())

    def renamed(name: str) -> str:
        return names.get(name, f"{name}_inner" if name in taken else name)

    for node in graph.node:
        node.input[:], node.output[:] = list(map(renamed, node.input)), list(map(renamed, node.output))
    for constant in graph.initializer:
        constant.name = renamed(constant.name)
    del graph.input[len(network.inputs) :], graph.value_info[:], graph.metadata_props[:]
    _declare(graph.input, network.inputs)
    _declare(graph.output, network.outputs)


def _declare(values: "list[onnx.ValueInfoProto]", tensors: Axes) -> None:
    for value, (name, axes) in zip(values, tensors.items(), strict=True):
        value.CopyFrom(onnx.helper.make_tensor_value_info(name, value.type.tensor_type.elem_type, axes))


def _move_out(tensor: onnx.TensorProto, path: Path) -> None:
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        onnx.external_data_helper.set_external_data(tensor, path.name, file.tell(), len(tensor.raw_data))
        file.write(tensor.raw_data)
    tensor.ClearField("raw_data")
