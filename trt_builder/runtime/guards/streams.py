"""Whether an attention function may be captured. SageAttention 2, for one, launches on the default stream.

A graph would miss such kernels, and a wait for the card ruins a capture. Under cudaMallocAsync, both are fatal.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ...cuda.graphs import fill, own_stream
from ...cuda.torch_api import stall
from ...models.accuracy import LIMIT, relative_error
from ...weights.seeded import seeded_tensor

# Smaller ones are handed to PyTorch by some libraries.
_SHAPE, _HEADS = (1, 2048, 256), 2
_STALL_CYCLES = 200_000_000


@functools.cache
def keeps_to_the_stream(attention: Callable[..., Tensor], device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda":
        return True
    try:
        return _probe(functools.partial(attention, None, _HEADS), device, dtype)
    except Exception:  # Another library's kernel may refuse the shape in any way.
        return False


def _probe(attend: Callable[..., Tensor], device: torch.device, dtype: torch.dtype) -> bool:
    """Attend to inputs that arrive late on our stream. A kernel on any other stream reads them too early."""
    given = [seeded_tensor(_SHAPE, dtype, device, seed) for seed in range(3)]
    inputs = [torch.zeros_like(each) for each in given]
    with own_stream(device):
        attend(*inputs)
        torch.cuda.synchronize(device)
        stall(_STALL_CYCLES)
        fill(inputs, given)
        arrived = torch.cuda.current_stream(device).record_event()
        actual, has_waited = attend(*inputs), arrived.query()
        torch.cuda.synchronize(device)
    return not has_waited and relative_error(actual, attend(*inputs)) < LIMIT
