"""CUDA graphs of a block or less. They run one after another, so they share the buffers that they read and write."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..cuda.graphs import capture, fill
from ..models.parts import Tensors
from .dispatch import Dispatch, Tally


@dataclass
class Graph:
    inputs: Tensors
    outputs: Tensors
    replay: Callable[[], Any]
    dispatch: Dispatch
    """It owns the kernels."""
    tally: Tally

    def __call__(self, inputs: Sequence[Tensor]) -> Tensors:
        """The results lie in buffers that the next graph overwrites."""
        fill(self.inputs, inputs)
        self.replay()
        return self.outputs


class Buffers:
    def __init__(self) -> None:
        self._shared: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()

    def __bool__(self) -> bool:
        """Whether any graph is alive."""
        return bool(self._shared)

    def graph(
        self, dispatch: Dispatch, work: Callable[..., Tensors], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Graph:
        """`work` has run on `dispatch` once, with tensors of the shapes and layouts of `inputs` and `outputs`."""
        read = tuple(self._like(index, tensor) for index, tensor in enumerate(inputs))
        written = tuple(self._like(~index, tensor) for index, tensor in enumerate(outputs))
        replay = capture(lambda: fill(written, work(*read)), inputs[0].device)
        return Graph(read, written, replay, dispatch, dispatch.tally)

    def _like(self, slot: int, tensor: Tensor) -> Tensor:
        key = slot, tensor.shape, tensor.stride(), tensor.dtype
        if (buffer := self._shared.get(key)) is None:
            with torch.inference_mode(False):
                buffer = self._shared[key] = torch.empty_like(tensor)
        return buffer
