"""The tactics that run on our own Triton kernels. They need no plan, and take any shape."""

import functools
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..core.errors import BackendUnavailable
from ..store.manifest import FP8, PRECISIONS
from .tensorrt_library import install_command

if TYPE_CHECKING:
    import torch

    from ..kernels.toolkit import Keep, Toolkit

TRITON = "triton"
TACTICS = (TRITON, FP8)

_FP8_CAPABILITY = (8, 9)
# The kernels count in 32 bits, and no part's result is more than four times its input.
_MAX_ELEMENTS = 1 << 29


@functools.cache
def is_installed() -> bool:
    """Triton 3.4 brought the tensor descriptors that the matrix products use."""
    triton = find_spec("triton")
    folders = (triton.submodule_search_locations or ()) if triton else ()
    return any(os.path.exists(os.path.join(folder, "tools", "tensor_descriptor.py")) for folder in folders)


def can_be_fast(device: "torch.device", dtype: "torch.dtype") -> bool:
    return device.type == "cuda" and dtype.itemsize == 2 and is_installed()


def fits(inputs: Sequence["torch.Tensor"]) -> bool:
    return all(tensor.numel() < _MAX_ELEMENTS for tensor in inputs)


def toolkit(tactic: str, copies: dict[Any, "torch.Tensor"], keep: "Keep") -> "Toolkit":
    from ..kernels.toolkit import Fp8Toolkit, Toolkit

    return Fp8Toolkit(copies, keep) if tactic == FP8 else Toolkit()


def check_precision(precision: str, device: "torch.device", dtype: str) -> None:
    import torch

    if precision not in PRECISIONS:
        raise BackendUnavailable(f"There is no precision {precision!r}. Choose one of: {', '.join(PRECISIONS)}.")
    if precision != FP8:
        return
    remedy = "Set precision to 'default'."
    if not is_installed():
        command = install_command("triton-windows" if sys.platform == "win32" else "triton")
        raise BackendUnavailable(f"FP8 needs Triton 3.4 or later. Run: {command}")
    if device.type != "cuda":
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise BackendUnavailable(f"FP8 needs an NVIDIA card, and the model runs on {device}. {remedy}")
    elif torch.cuda.get_device_capability(device) < _FP8_CAPABILITY:
        card = torch.cuda.get_device_name(device)
        raise BackendUnavailable(f"{card} has no FP8: that takes an RTX 40 series card or later. {remedy}")
    elif dtype == "float32":
        raise BackendUnavailable(f"FP8 is for models in float16 or bfloat16, and this one is in float32. {remedy}")
