"""Which TensorRT is installed, and whether it suits PyTorch: TensorRT-RTX 1.4 or classic TensorRT 10.1, or later."""

import functools
import importlib
import re
import sys
from importlib import metadata
from typing import Any

from ..core.errors import BackendUnavailable, summary
from ..core.packages import as_typed, install_command, is_importable, pip
from ..core.packages import python_command as python_command

RTX, CLASSIC = "tensorrt_rtx", "tensorrt"
RTX_VERSION = "1.6.1.120"
_LEAST = {RTX: (1, 4), CLASSIC: (10, 1)}
_BLACKWELL, _FIRST_FOR_BLACKWELL = (10, 0), (10, 8)


def installed() -> str | None:
    return next((name for name in (RTX, CLASSIC) if is_importable(name)), None)


def requirement(cuda_version: str | None) -> str:
    """Return the TensorRT wheel that suits a PyTorch built for this CUDA. TensorRT-RTX has none for CUDA 11."""
    major = _major(cuda_version) or "13"
    return "tensorrt-cu11" if major == "11" else f"tensorrt-rtx-cu{major}=={RTX_VERSION}"


def wheels() -> dict[str, str]:
    """Return the installed wheels of either TensorRT, with their versions."""
    found = ((str(package.metadata["Name"]), package) for package in metadata.distributions())
    return {name: package.version for name, package in found if re.match(r"tensorrt($|[-_](rtx|cu\d|libs|bind))", name)}


def conflict(cuda_version: str | None) -> str | None:
    """Describe TensorRT's wheels that are for another CUDA or of mixed releases, with the command that mends it."""
    ours = {name: version for name, version in wheels().items() if ("rtx" in name) == (installed() == RTX)}
    major = _major(cuda_version)
    strays = sorted(name for name in ours if major and re.findall(r"[-_]cu(\d+)", name) not in ([], [major]))
    releases = sorted({version.partition(".post")[0] for version in ours.values()})
    if strays:
        cause = f"{strays[0]} is not for PyTorch's CUDA {major}."
    elif len(releases) > 1:
        cause = f"TensorRT's wheels are of different releases ({', '.join(releases)})."
    else:
        return None
    removal = as_typed(pip("uninstall", *sorted(ours)))  # They share files, so all must go.
    return f"{cause} Run these two, one after the other:\n{removal}\n{install_command(requirement(cuda_version))}"


def crash_remedy() -> str:
    """Return the advice for a process that died without a word."""
    torch = sys.modules.get("torch")
    clash = conflict(torch.version.cuda) if torch else None
    return clash or "See that memory is free, and check the set-up."


@functools.cache
def library() -> Any:
    import torch

    wheel, name = requirement(torch.version.cuda), installed()
    if name is None:
        raise BackendUnavailable(f"TensorRT is not installed. Run: {install_command(wheel)}")
    try:
        module = importlib.import_module(name)
        release = _release(module)
    except Exception as error:
        remedy = conflict(torch.version.cuda) or f"Run: {install_command(f'--force-reinstall {wheel}')}"
        raise BackendUnavailable(f"{name} is installed but does not load ({summary(error)}). {remedy}") from error
    if release < _LEAST[name]:
        least, command = ".".join(map(str, _LEAST[name])), install_command(f"--upgrade {wheel}")
        raise BackendUnavailable(f"{name} {module.__version__} is too old: {least} is the least. Run: {command}")
    return module


def check_card(name: str, capability: tuple[int, int]) -> None:
    import torch

    module = library()
    if module.__name__ == CLASSIC and capability >= _BLACKWELL and _release(module) < _FIRST_FOR_BLACKWELL:
        raise BackendUnavailable(
            f"TensorRT {module.__version__} is too old for {name}, which takes 10.8. "
            f"Add TensorRT-RTX beside it: {install_command(requirement(torch.version.cuda))}"
        )


def is_rtx() -> bool:
    return library().__name__ == RTX


def _release(module: Any) -> tuple[int, ...]:
    return tuple(int(part) for part in module.__version__.split(".")[:2])


def _major(cuda_version: str | None) -> str:
    return (cuda_version or "").partition(".")[0]
