"""The segments of a call in which the host's Python runs as ever: whole blocks, and pieces of a UNet's."""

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
from ..models.transformer.whole_block import with_options
from .aliasing import OutputAliasing, aliasing_of, apply_aliasing
from .binding import Binding
from .dispatch import Tally
from .executor import Function, Outputs, Segment
from .network import EngineInUse

# The Python of a block takes up to 3 ms. A longer block hides that, and its graph would only hold memory.
MAX_GRAPH_MS = 3
MAX_GRAPH_BYTES = 128 << 20


class HostBlock(Segment):
    """A block on the host's own kernels, for which a graph is the whole gain."""

    limit = accuracy.LIMIT

    def __init__(
        self, binding: Binding, args: Any, kwargs: Any, variant: Hashable = None, weights: Hashable = None
    ) -> None:
        self._given = args, kwargs
        self._tree, inputs = flatten(with_options(args, kwargs, {}))
        if not inputs:
            raise NotCovered("they are called without a tensor")
        self._signature = variant, str(self._tree)
        form = self._signature, *(tensor.shape for tensor in inputs)
        super().__init__(binding, binding.lease(), inputs, form, weights)

    def function(self, inputs: Sequence[Tensor], graphed: bool) -> Function:
        return _bound(functools.partial(own_forward, self.binding.root), self._tree, self.lease.installer())

    def reference(self) -> tuple[Any, list[Tensor]]:
        """Blocks write into their inputs, so the host's gets copies. Those then show what it writes."""
        copies = {id(tensor): tensor.clone() for tensor in self.inputs}
        args, kwargs = self._given
        swap = functools.partial(tree_map_only, Tensor, lambda tensor: copies.get(id(tensor), tensor))
        args = [arg if isinstance(arg, dict) else swap(arg) for arg in args]
        kwargs = {name: value if isinstance(value, dict) else swap(value) for name, value in kwargs.items()}
        return own_forward(self.binding.root, *args, **kwargs), [copies[id(tensor)] for tensor in self.inputs]

    def check(self, outputs: Outputs, reference: tuple[Any, list[Tensor]]) -> OutputAliasing:
        accuracy.require_of_each(outputs, flatten(reference[0])[1], self._truth, self.limit)
        return aliasing_of(*reference, list(self.inputs))

    def result(self, outputs: Outputs, checked: OutputAliasing) -> Any:
        return apply_aliasing(checked, tuple(outputs), list(self.inputs))

    def in_pytorch(self) -> Any:
        return own_forward(self.binding.root, *self._given[0], **self._given[1])

    def _truth(self) -> list[Tensor]:
        return tensors_in(accuracy.in_float32(lambda a, k: own_forward(self.binding.root, *a, **k), *self._given))


class BlockOnPlans(HostBlock):
    """A transformer's block. Its parts run on its replica, which takes weights as they are stored."""

    def __init__(self, binding: Binding, args: Any, kwargs: Any, using: EngineInUse, options: Hashable) -> None:
        super().__init__(binding, args, kwargs, (using.id, options), using.weights)
        self._using, self.limit = using, using.precision.block_limit
        if not binding.refusals:  # One block then stands for its kind, at every shape that broadcasts alike.
            ones = tuple(tuple(length == 1 for length in tensor.shape) for tensor in self.inputs)
            self.checks = using.network.lasting_checks
            self.check_key = binding.kinds[binding.root], self._signature, ones, using.weights

    def function(self, inputs: Sequence[Tensor], graphed: bool) -> Function:
        block, replica, engine = self.binding.root, self.binding.replica, self._using.engine
        assert replica is not None
        kind, forward = self.binding.kinds[block], self._using.network.family.rule(block).forward
        self.dispatch = dispatch = self._using.dispatch({replica: kind})

        def on_plans(*args: Any, **kwargs: Any) -> Tensors:
            outputs = forward(dispatch, replica, *args, **kwargs)
            if not dispatch.tally.plan_runs:  # The host's own block is then the faster.
                raise NotCovered(engine.why_no_plan(kind))
            return outputs

        return _bound(on_plans, self._tree, self.binding.replica_installer())

    def wants_a_graph(self, tally: Tally | None = None) -> bool:
        if tally is not None:
            return sum(tally.ms.values()) < MAX_GRAPH_MS
        return self._using.can_be_captured and sum(each.nbytes for each in self.inputs) < MAX_GRAPH_BYTES

    def _truth(self) -> list[Tensor]:
        assert self.binding.replica is not None
        forward = functools.partial(own_forward, self.binding.replica)
        args, kwargs = unflatten(self._tree, [tensor.clone() for tensor in self.inputs])
        given = with_options(args, kwargs, self._using.network.host.exact_options)
        with torch.inference_mode(), self.lease.held(), self.binding.replica_installer()():
            return tensors_in(accuracy.in_float32(lambda a, k: forward(*a, **k), *given))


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

    def wants_a_graph(self, tally: Tally | None = None) -> bool:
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
