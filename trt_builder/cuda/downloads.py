"""Large results on their way from the card to RAM."""

import torch
from torch import Tensor

_STAGED_BYTES = 16 << 20


def downloaded(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to RAM through pinned memory. The driver alone would fill new pages one by one."""
    in_memory = tensor.permute(order := sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if not (tensor.is_cuda and device.type == "cpu" and in_memory.is_contiguous()):
        return tensor.to(device)
    result, count = torch.empty_like(tensor, device=device), _STAGED_BYTES // tensor.itemsize
    staged = torch.empty(count, dtype=tensor.dtype, pin_memory=True)
    targets, sources = (each.view(-1).split(count) for each in (result.permute(order), in_memory))
    for target, source in zip(targets, sources, strict=True):
        target.copy_(staged[: len(source)].copy_(source))
    return result
