"""The segments of a call in which the host's Python runs as ever: the host's own blocks, and pieces of a UNet's."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.errors import NotCovered
from ..core.tree_spec import flatten, tensors_in, unflatten
from ..cuda.graphed import BufferPool
from ..cuda.torch_api import tree_map_only
from ..models import accuracy
from ..models.parts import Piece, Run, Tensors, nchw, nhwc, own_forward
from .aliasing import OutputAliasing, aliasing_of, apply_aliasing
from .binding import Binding
from .executor import Function, Outputs, Segment
from .network import EngineInUse


class HostBlock(Segment):
    """A block on the host's own kernels, for which a graph is the whole gain."""

    def __init__(self, binding: Binding, args: Any, kwargs: Any, variant: Hashable) -> None:
        self._given = args, kwargs
        self._tree, inputs = flatten([args, kwargs])
        if not inputs:
            raise NotCovered("they are called without a tensor")
        form = variant, str(self._tree), *(tensor.shape for tensor in inputs)
        super().__init__(binding, binding.lease(), inputs, form, None)

    def function(self, inputs: Sequence[Tensor], graphed: bool) -> Function:
        return _bound(functools.partial(own_forward, self.binding.root), self._tree, self.lease.installer())

    def reference(self) -> tuple[Any, list[Tensor]]:
        """Blocks write into their inputs, so the host's gets copies. Those then show what it writes."""
        copies = {id(tensor): tensor.clone() for tensor in self.inputs}
        args, kwargs = tree_map_only(Tensor, lambda tensor: copies[id(tensor)], self._given)
        return own_forward(self.binding.root, *args, **kwargs), [copies[id(tensor)] for tensor in self.inputs]

    def check(self, outputs: Outputs, reference: tuple[Any, list[Tensor]]) -> OutputAliasing:
        accuracy.require_of_each(outputs, flatten(reference[0])[1], self._truth, accuracy.LIMIT)
        return aliasing_of(*reference, list(self.inputs))

    def result(self, outputs: Outputs, checked: OutputAliasing) -> Any:
        return apply_aliasing(checked, tuple(outputs), list(self.inputs))

    def in_pytorch(self) -> Any:
        return own_forward(self.binding.root, *self._given[0], **self._given[1])

    def _truth(self) -> list[Tensor]:
        return tensors_in(accuracy.in_float32(lambda a, k: own_forward(self.binding.root, *a, **k), *self._given))


class BlockPiece(Segment):
    """A stretch of a UNet's block that no patch reaches into."""

    def __init__(
        self, binding: Binding, piece: Piece, inputs: Tensors, layers: tuple[str, ...], using: EngineInUse
    ) -> None:
        form = using.id, piece, *((tensor.shape, tensor.dtype) for tensor in inputs)
        super().__init__(binding, binding.lease(layers), inputs, form, using.weights)
        self._piece, self._using, self.refusal_key = piece, using, (using.id, piece, using.weights)

    def function(self, inputs: Sequence[Tensor], graphed: bool) -> Function:
        self.dispatch = self._using.dispatch(self.binding.kinds)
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
        """Patches take views of an image that only work if its channels come first in memory."""
        contiguous = functools.partial(Tensor.clone, memory_format=torch.contiguous_format)
        return tuple(nhwc(contiguous(nchw(each))) if each.ndim == 4 else contiguous(each) for each in outputs)

    def in_pytorch(self) -> Tensors:
        return self.result(self.reference(), None)

    def _plainly(self, run: Run, *inputs: Tensor) -> Tensors:
        with self.lease.in_layers():
            return self._piece(run, self.binding.root, *inputs)


def _bound(forward: Callable[..., Any], tree: Any, install: Callable[[], Any]) -> Function:
    def run(*inputs: Tensor) -> Outputs:
        args, kwargs = unflatten(tree, inputs)
        with install():
            return flatten(forward(*args, **kwargs))[1]

    return run
