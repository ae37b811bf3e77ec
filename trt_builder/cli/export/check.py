"""Comparing an exported file, on ONNX Runtime, with PyTorch in float32."""

from dataclasses import dataclass
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor

from ...core.errors import BuildFailed
from ...core.profiles import CallShape
from ...models import accuracy
from .networks import Network

# They differ from each other and from the trace on every axis. The second's sides are no multiples of 64.
SHAPES = CallShape(1, 128, 192, 77), CallShape(2, 104, 72, 154)
FLOAT32_LIMIT = 1e-4


@dataclass(frozen=True)
class Example:
    inputs: dict[str, Tensor]
    truth: list[Tensor]


@torch.no_grad()
def examples(network: Network, dtype: torch.dtype) -> list[Example]:
    """Return inputs with PyTorch's results, so that its weights can go before ONNX Runtime loads its own."""
    given = [network.example(shape, dtype) for shape in SHAPES]
    return [Example(inputs, list(accuracy.in_float32(network.call, *inputs.values()))) for inputs in given]


def check(path: Path, cases: list[Example], dtype: torch.dtype) -> float:
    """Compare an exported file with PyTorch, and return the largest relative error."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Each of these would keep a second copy of the weights.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    # The CPU computes in float32, and the default order widens many weights long before they are needed.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    errors: list[float] = []
    for case in cases:
        results = session.run(None, {name: tensor.numpy() for name, tensor in case.inputs.items()})
        errors += map(accuracy.relative_error, map(torch.from_numpy, results), case.truth)
    verdict = accuracy.Verdict(max(errors), FLOAT32_LIMIT if dtype == torch.float32 else accuracy.LIMIT)
    if not verdict.passed:
        remedy = "Try --dtype float32." if dtype != torch.float32 else "Update PyTorch and onnxscript."
        raise BuildFailed(f"The exported {path.parent.name} gave {verdict}, so nothing was written. {remedy}")
    return verdict.error
