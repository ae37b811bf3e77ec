"""The tactics to run attention outside a plan."""

import functools
from collections.abc import Callable

from torch import Tensor

from ..core.host import Host
from ..cuda.torch_api import attention_kernels
from ..models.parts import attend
from ..store.manifest import PYTORCH
from . import fused

Attention = Callable[[Tensor, Tensor, Tensor, int], Tensor]

_KERNELS = ("cudnn", "flash", "efficient")


def attention_tactics(host: Host) -> dict[str, Attention]:
    """By name. `PYTORCH` takes the first kernel that accepts the inputs, and so always works."""
    tactics: dict[str, Attention] = {name: functools.partial(_with, [name]) for name in _KERNELS}
    tactics[PYTORCH] = functools.partial(_with, [*_KERNELS, "math"])
    if fused.is_installed():
        tactics[fused.TRITON] = few_keys
    if host.attention:
        tactics[f"host {host.settings['attention']}"] = host.attention
    return tactics


def few_keys(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    from ..kernels import attention

    return attention.attend(q, k, v, heads) if len(q) == len(k) and fused.fits([q]) else attend(q, k, v, heads)


def _with(kernels: list[str], q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    if not q.is_cuda:
        return attend(q, k, v, heads)
    with attention_kernels(*kernels):
        return attend(q, k, v, heads)
