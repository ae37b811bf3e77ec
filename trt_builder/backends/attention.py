"""The ways to run attention outside a plan."""

import functools
from collections.abc import Callable

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..families.parts import attend
from ..host import Host
from ..store.manifest import PYTORCH
from . import fused

Attention = Callable[[Tensor, Tensor, Tensor, int], Tensor]

_KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def attention_ways(host: Host) -> dict[str, Attention]:
    """By name. `PYTORCH` takes the first kernel that accepts the inputs, and so always works."""
    ways: dict[str, Attention] = {name: functools.partial(_with, [kernel]) for name, kernel in _KERNELS.items()}
    ways[PYTORCH] = functools.partial(_with, [*_KERNELS.values(), SDPBackend.MATH])
    if fused.is_installed():
        ways[fused.TRITON] = few_keys
    if host.attention:
        ways[f"host {host.settings['attention']}"] = host.attention
    return ways


def few_keys(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    from ..kernels import attention

    return attention.attend(q, k, v, heads) if len(q) == len(k) and fused.fits([q]) else attend(q, k, v, heads)


def _with(kernels: list[SDPBackend], q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    if not q.is_cuda:
        return attend(q, k, v, heads)
    with sdpa_kernel(kernels, set_priority=True):
        return attend(q, k, v, heads)
