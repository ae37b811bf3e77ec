"""A whole network call as a CUDA graph."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .call import Call, fresh
from .dispatch import Dispatch
from .graphs import Later, capture, give_back_memory, own_stream
from .kept import Kept


def run_directly(dispatch: Dispatch, call: Call) -> Tensor:
    with own_stream(call.device):
        return dispatch.run(call.in_pytorch, Kept(None))


class Replay:
    """Serves all calls with the key of `call`, for as long as no weight moves.

    There are two graphs: one fills what is kept from the prompt and the weights, and one runs a step.
    """

    def __init__(self, dispatch: Dispatch, call: Call) -> None:
        inputs = tree_map_only(Tensor, torch.clone, call.inputs)
        self._inputs, self._prompt = _tensors(inputs), inputs["prompt"]
        self._kept = Kept(self._prompt)
        self._forward = functools.partial(_forward, dispatch, call.forward, inputs, self._kept)
        with own_stream(call.device):
            warm = self._forward()
        self._output = output = torch.empty_like(warm, memory_format=torch.contiguous_format)
        del warm
        give_back_memory(call.device)  # The graphs' pool cannot reuse what the warm-up left cached.
        forward = self._forward
        self._refresh = capture(self._kept.refresh, call.device)
        self._step = capture(lambda: output.copy_(forward()), call.device)
        self._kept_for: Hashable = None
        self._mistrusted: Hashable = None

    def __call__(self, call: Call) -> Tensor:
        """The result lies in a buffer that the next call overwrites."""
        probably_same = call.prompt is not None and call.prompt == self._kept_for and call.prompt != self._mistrusted
        differs = Later((call.inputs["prompt"] != self._prompt).any()) if probably_same else None
        for buffer, tensor in zip(self._inputs, _tensors(call.inputs), strict=True):
            buffer.copy_(tensor)
        if differs is not None:
            # The step is queued before the comparison is read, so that the card never waits for Python.
            self._step()
            if not differs.value():
                return self._output
            self._mistrusted = call.prompt
        self._kept_for = call.prompt
        self._refresh()
        self._step()
        return self._output


def _forward(dispatch: Dispatch, forward: Callable[[Any], Tensor], inputs: dict[str, Any], kept: Kept) -> Tensor:
    return dispatch.run(lambda: forward(fresh(inputs)), kept)


def _tensors(inputs: dict[str, Any]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
