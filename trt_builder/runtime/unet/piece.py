"""A stretch of a UNet's block that no patch reaches into, as a segment."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...cuda.channels_last import channels_first, channels_last
from ...cuda.graphed import BufferPool
from ...graph.part import Tensors
from ...models import accuracy
from ...models.unet.run import Piece, Run
from ..binding import Binding
from ..executor import Function, Outputs, Segment
from ..network import EngineInUse
from .dispatch import UNetDispatch


class BlockPiece(Segment):
    def __init__(
        self, binding: Binding, piece: Piece, inputs: Tensors, layers: tuple[str, ...], using: EngineInUse
    ) -> None:
        form = using.id, piece, *((tensor.shape, tensor.dtype) for tensor in inputs)
        super().__init__(binding, binding.lease(layers), inputs, form, using.weights)
        self._piece, self._using, self.refusal_key = piece, using, (using.id, piece, using.weights)

    def function(self, inputs: Sequence[Tensor], graphed: bool) -> Function:
        self.dispatch = UNetDispatch.on(self._using, self.binding.kinds)
        work, install = functools.partial(self._piece, self.dispatch, self.binding.root), self.lease.installer()

        def run(*given: Tensor) -> Tensors:
            with install():
                return work(*given)

        return run

    def wants_a_graph(self) -> bool:
        return self._using.can_be_captured

    def input_buffers(self, pool: BufferPool) -> Sequence[Tensor]:
        contiguous = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in self.inputs]
        return pool.like(contiguous, "input", self.inputs[0].device)

    def reference(self) -> Tensors:
        return self._plainly(Run(self._using.attention), *self.inputs)

    def check(self, outputs: Outputs, reference: Tensors) -> None:
        truth = functools.partial(accuracy.in_float32, functools.partial(self._plainly, Run()), *self.inputs)
        accuracy.require_of_each(outputs, reference, truth, self._using.precision.call_limit)

    def result(self, outputs: Outputs, checked: None) -> Tensors:
        """Return copies with their channels first in memory, without which patches' views of an image fail."""
        contiguous = functools.partial(Tensor.clone, memory_format=torch.contiguous_format)
        return tuple(
            channels_last(contiguous(channels_first(each))) if each.ndim == 4 else contiguous(each) for each in outputs
        )

    def in_pytorch(self) -> Tensors:
        return self.result(self.reference(), None)

    def _plainly(self, run: Run, *inputs: Tensor) -> Tensors:
        with self.lease.in_layers():
            return self._piece(run, self.binding.root, *inputs)
