"""Whether a precision can run on Triton here."""

import os
from typing import TYPE_CHECKING

from ..core import triton_setup
from ..core.errors import BackendUnavailable, UnknownOption, UnsupportedModel
from ..core.host import Architecture
from ..core.precisions import PRECISIONS
from ..core.triton_setup import is_installed as is_installed

if TYPE_CHECKING:
    import torch


def check_precision_for(architecture: Architecture, name: str, device: "torch.device") -> None:
    check_precision(name, device, architecture.dtype)
    if PRECISIONS[name].needs_stored_weights and "storage" not in architecture.config:
        raise UnsupportedModel(f"Precision {name!r} is for ComfyUI and diffusers. Set it to 'default'.")


def check_precision(name: str, device: "torch.device", dtype: str) -> None:
    import torch

    if name not in PRECISIONS:
        raise UnknownOption(f"There is no precision {name!r}. Choose one of: {', '.join(PRECISIONS)}.")
    precision, remedy = PRECISIONS[name], "Set precision to 'default'."
    if not precision.is_lossy:
        return
    if problem := triton_setup.problem():
        raise BackendUnavailable(f"{precision} runs on Triton. {problem}")
    if device.type != "cuda":
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise BackendUnavailable(f"{precision} needs an NVIDIA card, and the model runs on {device}. {remedy}")
    elif torch.cuda.get_device_capability(device) < precision.capability:
        card = torch.cuda.get_device_name(device)
        raise BackendUnavailable(f"{card} has no {precision}: that takes {precision.first_cards} or later. {remedy}")
    elif dtype == "float32":
        raise BackendUnavailable(f"{precision} is for models in 16 bits, and this one is in float32. {remedy}")
