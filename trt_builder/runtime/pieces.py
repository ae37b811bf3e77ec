"""A call that cannot be one CUDA graph: the host's Python runs as ever, and each piece of a block is a graph.

That Python may depend on the step and keep state, so nothing here ever runs it a second time.
"""

import functools
import logging
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import EngineError, is_out_of_memory, summary
from ..core.lru import keep_recent
from ..cuda.graphs import give_back_memory, own_stream
from ..models import accuracy
from ..models.parts import Run, Tensors, nchw, nhwc, own_forward
from .buffered import Buffers, Graph
from .call import tensors_in
from .dispatch import Dispatch, Tally, outside_autocast
from .guards.watch import addresses, weight_tables
from .interception import attached
from .streaming import on_the_card

MAX_SHAPES = 4
"""For each piece."""

log = logging.getLogger(__name__)

Function = Callable[..., Tensors]


class Pieces(Run):
    def __init__(self, dispatch: Dispatch, streamed: dict[nn.Module, list[nn.Module]], limit: float) -> None:
        self._dispatch, self._streamed, self._limit = dispatch, streamed, limit
        self._tables = {block: weight_tables(block.modules()) for block in dispatch.kinds}
        self._addresses = {block: addresses(tables) for block, tables in self._tables.items()}
        self._graphs: dict[Hashable, dict[Hashable, Graph]] = {}
        self._buffers = Buffers()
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
        moved = addresses(self._tables[block]) != self._addresses[block]
        if moved or torch.is_grad_enabled() or (torch.is_autocast_enabled() and not self._dispatch.host.autocast):
            return own_forward(block, *args, **kwargs)
        if block not in self._streamed:
            return forward(self, block, *args, **kwargs)
        with on_the_card(self._streamed[block], self._dispatch.host, tensors_in((args, kwargs))[0]):
            return forward(self, block, *args, **kwargs)

    def can_join(self, blocks: Iterable[nn.Module]) -> bool:
        return all(block in self._tables and block not in self._streamed for block in blocks)

    def piece(self, function: Function, block: nn.Module, *inputs: Tensor) -> Tensors:
        return outside_autocast(functools.partial(self._piece, function, block), self._dispatch.host, inputs)

    def _piece(self, function: Function, block: nn.Module, *inputs: Tensor) -> Tensors:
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
        # The weights of a streamed block lie elsewhere at each call, so no graph can hold them.
        if block in self._streamed or not self._dispatch.can_be_captured:
            with own_stream(inputs[0].device):
                outputs = self._dispatch.alone(function, block, *inputs)
            outputs, tally = tuple(map(_as_hosts_expect, outputs)), self._dispatch.tally
        else:
            graphs = self._graphs.setdefault((function, block), {})
            graph = graphs.get(shapes) or self._capture(function, block, inputs)
            outputs, tally = keep_recent(graphs, shapes, graph, MAX_SHAPES)(inputs), graph.tally
        if (key := (function, block, shapes, self._weights)) not in self._checked:
            plain = functools.partial(function, Run(), block)
            accuracy.require_of_each(outputs, plain(*inputs), lambda: accuracy.in_float32(plain, *inputs), self._limit)
            self._checked.add(key)
        return outputs, tally

    def _capture(self, function: Function, block: nn.Module, inputs: Tensors) -> Graph:
        work = functools.partial(self._dispatch.alone, function, block)
        inputs = tuple(tensor.contiguous() for tensor in inputs)
        with own_stream(inputs[0].device), self._dispatch.rehearsing():
            results = work(*inputs)
        outputs = [_as_hosts_expect(result.new_empty(result.shape)) for result in results]
        return self._buffers.graph(self._dispatch, work, inputs, outputs)


def _as_hosts_expect(result: Tensor) -> Tensor:
    """Patches take views of an image that only work if its channels come first in memory."""
    return nhwc(nchw(result).contiguous()) if result.ndim == 4 else result
