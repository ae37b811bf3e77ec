"""ONNX Runtime on the CPU. It runs the graphs that TensorRT is given, on the same bound tensors."""

from collections.abc import Sequence
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor

from ..store.manifest import Shapes
from .plan import InputRanges, Kernel, operand_name


def build(graph: bytes, ranges: InputRanges, device: torch.device, folder: Path) -> bytes:
    from .onnx_graph import specialise

    return specialise(graph, ranges)


class LoadedPlan:
    def __init__(self, plan: bytes, cache: bytes | None, device: torch.device) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        # Dozens of sessions take turns, so none may hold on to cores or memory between its runs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = False
        options.intra_op_num_threads = min(torch.get_num_threads(), 4)
        self._session = onnxruntime.InferenceSession(plan, options, providers=["CPUExecutionProvider"])

    def kernel(self, shapes: Shapes) -> Kernel:
        return self._run

    def cache(self) -> bytes | None:
        return None

    def _run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        binding = self._session.io_binding()
        for index, tensor in enumerate(operands):
            element = str(tensor.dtype).removeprefix("torch.")
            binding.bind_input(operand_name(index), "cpu", 0, element, tuple(tensor.shape), tensor.data_ptr())
        for output in self._session.get_outputs():
            binding.bind_output(output.name, "cpu")
        self._session.run_with_iobinding(binding)
        return [torch.from_numpy(output) for output in binding.copy_outputs_to_cpu()]
