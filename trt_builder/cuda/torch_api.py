"""What differs between the releases of PyTorch that hosts have, from WebUI's 2.1 on."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

VERSION = tuple(int(number) for number in torch.__version__.split(".")[:2])


def tree_leaves(tree: Any) -> list[Any]:
    return tree_flatten(tree)[0]


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """What autocast computes in, if it is on."""
    if VERSION >= (2, 4):
        return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    if device_type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def without_autocast(device_type: str) -> AbstractContextManager[Any]:
    return torch.autocast(device_type, enabled=False) if autocast_dtype(device_type) else nullcontext()


def attention_kernels(*names: str) -> AbstractContextManager[Any]:
    """Limits attention to some of "cudnn", "flash", "efficient" and "math", preferred in the order given."""
    if VERSION < (2, 6):  # These have no order of preference, and no cuDNN attention that is fit for use.
        return torch.backends.cuda.sdp_kernel("flash" in names, "math" in names, "efficient" in names)
    from torch.nn.attention import SDPBackend, sdpa_kernel

    kernels = [getattr(SDPBackend, "MATH" if name == "math" else f"{name.upper()}_ATTENTION") for name in names]
    return sdpa_kernel(kernels, set_priority=True)
