"""A call that cannot be one CUDA graph: the host's Python runs as ever, and each piece of a block is a graph.

That Python may depend on the step and keep state, so nothing here ever runs it a second time.
"""

import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import accuracy
from ..errors import EngineError, is_out_of_memory, summary
from ..families.parts import Run, Tensors, nchw, nhwc, own_forward
from .attach import attached
from .call import tensors_in
from .dispatch import Dispatch, Tally
from .graphs import capture, give_back_memory, own_stream
from .streaming import on_the_card

MAX_SHAPES = 4
"""For each piece."""

log = logging.getLogger(__name__)

Function = Callable[..., Tensors]


@dataclass
class _Graph:
    inputs: Tensors
    outputs: Tensors
    replay: Callable[[], Any]
    tally: Tally


class Pieces(Run):
    def __init__(self, dispatch: Dispatch, streamed: dict[nn.Module, list[nn.Module]], limit: float) -> None:
        self._dispatch, self._streamed, self._limit = dispatch, streamed, limit
        self._tables = {block: [x._parameters for x in block.modules() if x._parameters] for block in dispatch.kinds}
        self._addresses = {block: self._look(block) for block in self._tables}
        self._graphs: dict[Hashable, dict[Hashable, _Graph]] = {}
        self._buffers: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()
        self._checked: set[Hashable] = set()
        self._refused: dict[Hashable, str] = {}
        self._weights: Hashable = None
        self.tally, self.notes = Tally(), set[str]()
        self.out_of_memory = False

    def run(self, forward: Callable[[], Any], weights: Hashable) -> Any:
        self.tally, self.notes, self.out_of_memory, self._weights = Tally(), set(), False, weights
        with attached(self, self._dispatch.family, self._tables):
            return forward()

    def enter(self, forward: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A patch may load another model in mid-call, which can push this one's weights off the card.
        if self._look(block) != self._addresses[block] or torch.is_grad_enabled() or torch.is_autocast_enabled():
            return own_forward(block, *args, **kwargs)
        if block not in self._streamed:
            return forward(self, block, *args, **kwargs)
        with on_the_card(self._streamed[block], self._dispatch.host, tensors_in((args, kwargs))[0]):
            return forward(self, block, *args, **kwargs)

    def can_join(self, blocks: Iterable[nn.Module]) -> bool:
        return all(block in self._tables and block not in self._streamed for block in blocks)

    def piece(self, function: Function, block: nn.Module, *inputs: Tensor) -> Tensors:
        key = function, block
        if (key, self._weights) in self._refused:
            self.notes.add(self._refused[key, self._weights])
        elif not self.out_of_memory:
            try:
                with nullcontext() if torch.is_inference_mode_enabled() else torch.inference_mode():
                    outputs, tally = self._checked_run(function, block, inputs)
                self.tally.add(tally)
                return tuple(output.clone() for output in outputs)
            except (EngineError, RuntimeError, OSError) as error:
                log.debug("A piece failed", exc_info=True)
                self.out_of_memory = is_out_of_memory(error)
                if not self.out_of_memory:
                    self._refused[key, self._weights] = note = f"A block was set aside. {summary(error)}"
                    self.notes.add(note)
            self._graphs.pop(key, None)
            if self.out_of_memory:
                self._graphs.clear()
                give_back_memory(inputs[0].device)
        return tuple(map(_as_hosts_expect, function(Run(), block, *inputs)))

    def _checked_run(self, function: Function, block: nn.Module, inputs: Tensors) -> tuple[Tensors, Tally]:
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        if block in self._streamed:  # Its weights lie elsewhere at each call, so no graph can hold them.
            with own_stream(inputs[0].device):
                outputs = self._dispatch.alone(function, block, *inputs)
            outputs, tally = tuple(map(_as_hosts_expect, outputs)), self._dispatch.tally
        else:
            graph = self._replay(function, block, inputs, shapes)
            outputs, tally = graph.outputs, graph.tally
        if (key := (function, block, shapes, self._weights)) not in self._checked:
            self._check(functools.partial(function, Run(), block), inputs, outputs)
            self._checked.add(key)
        return outputs, tally

    def _replay(self, function: Function, block: nn.Module, inputs: Tensors, shapes: Hashable) -> _Graph:
        graphs = self._graphs.setdefault((function, block), {})
        graph = graphs.pop(shapes, None) or self._capture(function, block, inputs)
        graphs[shapes] = graph
        if len(graphs) > MAX_SHAPES:
            del graphs[next(iter(graphs))]
        for buffer, tensor in zip(graph.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        graph.replay()
        return graph

    def _capture(self, function: Function, block: nn.Module, inputs: Tensors) -> _Graph:
        dispatch, device = self._dispatch, inputs[0].device
        buffers = tuple(self._buffer(index, tensor).copy_(tensor) for index, tensor in enumerate(inputs))
        with own_stream(device), dispatch.rehearsing():
            results = dispatch.alone(function, block, *buffers)
        outputs = tuple(self._buffer(~index, result) for index, result in enumerate(results))

        def work() -> None:
            for output, result in zip(outputs, dispatch.alone(function, block, *buffers), strict=True):
                output.copy_(result)

        return _Graph(buffers, outputs, capture(work, device), dispatch.tally)

    def _check(self, plain: Function, inputs: Tensors, outputs: Tensors) -> None:
        for index, (output, expected) in enumerate(zip(outputs, plain(*inputs), strict=True)):
            truth = functools.partial(lambda at: accuracy.in_float32(plain, *inputs)[at], index)
            verdict = accuracy.check_call(output, expected, truth, self._limit)
            if not verdict.passed:
                raise EngineError(f"With these weights it gave {verdict}.")

    def _buffer(self, slot: int, like: Tensor) -> Tensor:
        """Pieces run one after another, so they share their buffers. Those for results have negative slots."""
        key = slot, like.shape, like.dtype
        buffer = self._buffers.get(key)
        if buffer is None:
            buffer = like.new_empty(like.shape)
            buffer = self._buffers[key] = _as_hosts_expect(buffer) if slot < 0 else buffer
        return buffer

    def _look(self, block: nn.Module) -> list[int]:
        return [weight.data_ptr() for table in self._tables[block] for weight in table.values() if weight is not None]


def _as_hosts_expect(result: Tensor) -> Tensor:
    """Patches take views of an image that only work if its channels come first in memory."""
    return nhwc(nchw(result).contiguous()) if result.ndim == 4 else result
