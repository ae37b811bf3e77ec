"""A function of tensors as a CUDA graph. It knows nothing of networks."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from .graphs import Siblings, capture, fill

_SIZE_BITS, _LEAST_STEP = 4, 512


class BufferPool:
    """The inputs and outputs of graphs that run one after another, and so can share them."""

    def __init__(self, siblings: Siblings | None = None) -> None:
        """With `siblings`, the graphs get a memory pool of their own."""
        self.siblings = siblings
        self._shared: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()

    def like(self, tensors: Sequence[Tensor], role: str, device: torch.device) -> tuple[Tensor, ...]:
        """Return buffers like some tensors. Those of nearly one size share their memory, so a new prompt takes none."""
        buffers, counts = [], Counter[int]()
        for tensor in tensors:
            step = max(_LEAST_STEP, 1 << max(0, tensor.nbytes.bit_length() - _SIZE_BITS))
            counts[size := -(-tensor.nbytes // step) * step] += 1
            if (memory := self._shared.get(key := (role, size, counts[size]))) is None:
                memory = self._shared[key] = torch.empty(size, dtype=torch.uint8, device=device)
            strides = torch.empty_like(tensor, device=device).stride()
            buffers.append(memory.view(tensor.dtype).as_strided(tensor.shape, strides))
            vars(buffers[-1])["memory"] = memory  # In inference mode, a view does not keep its base.
        return tuple(buffers)


class GraphedCallable:
    """Replays `function(*inputs)`, which has run once on `own_stream` before, and gave the like of `outputs`."""

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        pool: BufferPool,
    ) -> None:
        """`inputs` are the buffers that the graph reads."""
        self.inputs, device = inputs, inputs[0].device
        self.outputs = written = pool.like(outputs, "output", device)
        self.replay = capture(lambda: fill(written, function(*inputs)), device, pool.siblings)

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Replay the graph. The results lie in buffers that the pool's next graph overwrites."""
        fill(self.inputs, inputs)
        self.replay()
        return self.outputs
