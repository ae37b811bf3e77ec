"""PyTorch's own kernels: for a part as it is written, and each of those that it has for attention."""

import functools

import torch
from torch import Tensor

from ..cuda.torch_api import attention_kernels
from ..models.family import Family
from ..models.parts import attend
from ..store.manifest import ATTENTION, IN_PARTS, PYTORCH, Choice, Spec
from .tactic import Tactic

_KERNELS = ("cudnn", "flash", "efficient")


def _attend(kernels: list[str], q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    if not q.is_cuda:
        return attend(q, k, v, heads)
    with attention_kernels(*kernels):
        return attend(q, k, v, heads)


def _is_attention(spec: Spec, family: Family, choice: Choice, device: torch.device) -> bool:
    return choice.part == ATTENTION


def _suits(spec: Spec, family: Family, choice: Choice, device: torch.device) -> bool:
    """On a card, its attention is the first of the others that accepts the inputs."""
    return device.type != "cuda" if choice.part == ATTENTION else choice.tactic != IN_PARTS


TACTICS = (
    *(
        Tactic(name, _is_attention, attend=functools.partial(_attend, [name]), prepares_each_shape=name == "cudnn")
        for name in _KERNELS
    ),
    Tactic(PYTORCH, _suits, attend=functools.partial(_attend, [*_KERNELS, "math"])),
)
