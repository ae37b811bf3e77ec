"""The backends that turn a part into something that runs, and which of them this machine has."""

import importlib
import sys
from typing import TYPE_CHECKING

from ..core.errors import BackendUnavailable, UnknownOption
from ..core.settings import number
from ..store.manifest import Environment, Spec
from . import onnxruntime_providers, tensorrt_library, triton_library

if TYPE_CHECKING:
    import torch

AUTO, TENSORRT, ONNXRUNTIME, TORCH = "auto", "tensorrt", "onnxruntime", "torch"
NAMES = (AUTO, TENSORRT, ONNXRUNTIME, TORCH)
INDUCTOR, INDUCTOR_INT8, INDUCTOR_FP8, TRITON = "inductor", "inductor_int8", "inductor_fp8", "triton"
LEAST_CAPABILITY, HOPPER = (7, 5), (9, 0)
HOPPER_FAULT = "On this card TensorRT-RTX now and then gives wrong values while another process uses the card."


def environment(backend: str, device: "torch.device", dtype: str) -> Environment:
    """Return what `backend` would build for on `device`. `auto` takes the first backend that is sound there."""
    import torch

    if backend not in NAMES:
        raise UnknownOption(f"There is no backend {backend!r}. Choose one of: {', '.join(NAMES)}.")
    if device.type not in ("cuda", "cpu") or (device.type == "cuda" and torch.version.cuda is None):
        raise BackendUnavailable(f"The model runs on {device}, which is no NVIDIA card. Use it without TRT Builder.")
    if backend == AUTO:
        backend = ONNXRUNTIME if device.type == "cpu" else TENSORRT if _suits_tensorrt(device, dtype) else TORCH
    card = "cpu"
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        card = f"{properties.name} sm{properties.major}{properties.minor}"
    cuda = (torch.version.cuda or "").partition(".")[0] if backend == TENSORRT else ""
    return Environment(backend, _library(backend, device, dtype), card, sys.platform, cuda)


def mismatch(spec: Spec, device: "torch.device") -> str | None:
    """Return why an engine does not suit this machine."""
    built_for, dtype = spec.environment, spec.architecture.dtype
    try:
        here = environment(built_for.backend, device, dtype)
        triton_library.check_precision(spec.precision, device, dtype)
    except BackendUnavailable as error:
        return f"It was built with {built_for}. {error}"
    return None if built_for.suits(here) else f"It was built with {built_for}, and this is {here}."


def least_capability(dtype: str) -> tuple[int, int]:
    """Return the lowest compute capability on which TensorRT takes a dtype."""
    return (8, 0) if dtype == "bfloat16" else LEAST_CAPABILITY


def tensorrt_problem() -> str | None:
    try:
        tensorrt_library.library()
    except BackendUnavailable as error:
        return str(error)
    return None


def has_hopper_fault(built_for: Environment) -> bool:
    """Tell whether an engine is TensorRT-RTX's on Hopper, where that can be wrong: see docs/architecture.md."""
    affected = built_for.library.startswith(f"{tensorrt_library.RTX} ") and built_for.device.endswith(" sm90")
    return affected and not number("TRT_BUILDER_TRUST_HOPPER", 0)


def _suits_tensorrt(device: "torch.device", dtype: str) -> bool:
    try:
        return not has_hopper_fault(environment(TENSORRT, device, dtype))
    except BackendUnavailable:
        return False


def _library(backend: str, device: "torch.device", dtype: str) -> str:
    import torch

    if backend == TORCH:
        return "torch"
    if backend == TENSORRT:
        trt = tensorrt_library.library()
        if device.type != "cuda":
            raise BackendUnavailable(
                "TensorRT needs an NVIDIA GPU, and the model runs on the CPU. "
                "Put the model on a GPU, or set the backend to 'auto'."
            )
        card = torch.cuda.get_device_properties(device)
        if (card.major, card.minor) < (least := least_capability(dtype)):
            raise BackendUnavailable(
                f"TensorRT needs compute capability {least[0]}.{least[1]} for {dtype}, and {card.name} has "
                f"{card.major}.{card.minor}. Set the backend to 'auto' or 'torch'."
            )
        tensorrt_library.check_card(card.name, (card.major, card.minor))
        return f"{trt.__name__} {trt.__version__}"
    if dtype == "bfloat16":
        raise BackendUnavailable("The onnxruntime backend cannot run bfloat16. Load the model in float16 or float32.")
    provider = onnxruntime_providers.provider_for(device.type)
    if provider == onnxruntime_providers.TENSORRT:  # Its engine cache is tied to both releases.
        versions = [importlib.import_module(name).__version__ for name in (ONNXRUNTIME, tensorrt_library.CLASSIC)]
        return f"onnxruntime {versions[0]} with tensorrt {versions[1]}"
    return "onnxruntime"  # These plans are plain ONNX, which any release loads.
