"""Which of ONNX Runtime's providers runs on a device, and making sure that it really does."""

import importlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..core.errors import BackendUnavailable
from ..core.packages import install_command, is_importable
from . import tensorrt_library

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"

# The arithmetic on shapes always runs on the CPU. None of these is ever a part of it.
_HEAVY = ("Conv", "MatMul", "Gemm", "Normalization", "Softmax", "Resize", "Gelu", "Erf", "Sigmoid", "Transpose", "Pad")


def provider_for(device_type: str) -> str:
    """Return the provider to use. TensorRT's is listed even where the classic TensorRT that it needs is absent."""
    if not is_importable("onnxruntime"):
        where, package = ("CPU", "onnxruntime") if device_type == "cpu" else ("GPU", "onnxruntime-gpu")
        command = install_command(package)
        raise BackendUnavailable(
            f"The model runs on the {where}, where this backend needs ONNX Runtime. Run: {command}"
        )
    if device_type == "cpu":
        return CPU
    listed = importlib.import_module("onnxruntime").get_available_providers()
    if TENSORRT in listed and is_importable(tensorrt_library.CLASSIC):
        with suppress(ImportError, OSError):
            importlib.import_module(tensorrt_library.CLASSIC)  # This loads its libraries, for the provider to find.
            return TENSORRT
    if CUDA not in listed:
        command = install_command("onnxruntime-gpu")
        raise BackendUnavailable(f"This ONNX Runtime is for the CPU alone. Uninstall onnxruntime, and run: {command}")
    return CUDA


def require_in_use(session: Any, provider: str) -> None:
    """Raise if ONNX Runtime has gone on to another provider, which it would only log."""
    remedy = "Install the onnxruntime-gpu that is built for PyTorch's CUDA, or set the backend to 'auto'."
    session.disable_fallback()
    if (actual := session.get_providers()[0]) != provider:
        raise BackendUnavailable(f"ONNX Runtime could not load its {provider}, and fell back to {actual}. {remedy}")
    if provider != CPU and (stray := heavy_operators_on_the_cpu(session)):
        raise BackendUnavailable(f"ONNX Runtime's {provider} has left {stray[0]} to the CPU. {remedy}")


def heavy_operators_on_the_cpu(session: Any) -> Sequence[str]:
    """Return the operators on tensors that a session leaves to the CPU. Releases before 1.24 do not tell."""
    groups: Any = getattr(session, "get_provider_graph_assignment_info", tuple)()
    operators = [node.op_type for group in groups if group.ep_name == CPU for node in group.get_nodes()]
    return [operator for operator in operators if operator.endswith(_HEAVY)]
