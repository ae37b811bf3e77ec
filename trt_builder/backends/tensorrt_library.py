"""Which TensorRT is installed: TensorRT-RTX, or classic TensorRT 10.1 or later."""

import functools
import importlib
import importlib.util
import sys
from typing import Any

from ..errors import BackendUnavailable, summary

RTX, CLASSIC = "tensorrt_rtx", "tensorrt"
RTX_VERSION = "1.6.1.120"


def installed() -> str | None:
    return next((name for name in (RTX, CLASSIC) if importlib.util.find_spec(name)), None)


def requirement(cuda_version: str | None) -> str:
    """The TensorRT wheel that suits a PyTorch built for this CUDA."""
    return f"tensorrt-rtx-cu{(cuda_version or '13').partition('.')[0]}=={RTX_VERSION}"


def install_command(package: str) -> str:
    return f'"{sys.executable}" -m pip install {package}'


@functools.cache
def library() -> Any:
    import torch

    remedy = f"Run: {install_command(requirement(torch.version.cuda))}"
    name = installed()
    if name is None:
        raise BackendUnavailable(f"TensorRT is not installed. {remedy}")
    try:
        module = importlib.import_module(name)
    except Exception as error:
        raise BackendUnavailable(f"{name} is installed but does not load ({summary(error)}). {remedy}") from error
    if name == CLASSIC and [int(part) for part in module.__version__.split(".")[:2]] < [10, 1]:
        raise BackendUnavailable(f"TensorRT {module.__version__} is too old: 10.1 is the least. {remedy}")
    return module


def is_rtx() -> bool:
    return library().__name__ == RTX
