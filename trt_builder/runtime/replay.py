"""A whole network call as a CUDA graph."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..cuda.graphs import Later, capture, fill, give_back_memory, own_stream
from ..cuda.torch_api import tree_map_only
from .call import Call, fresh, tensors_in
from .dispatch import Dispatch
from .invariants import StepInvariantCache


def run_directly(dispatch: Dispatch, call: Call) -> Any:
    with own_stream(call.device):
        return dispatch.run(call.in_pytorch, StepInvariantCache(None))


class Replay:
    """Serves all calls with the key of `call`, for as long as no weight moves.

    There are three graphs: two fill what is kept from the weights and from the prompt, and one runs a step.
    """

    def __init__(self, dispatch: Dispatch, call: Call, halves_equal: bool = False) -> None:
        inputs = tree_map_only(Tensor, torch.clone, call.inputs)
        self._inputs, self._prompt, self._halves_equal = tensors_in(inputs), inputs.get("prompt"), halves_equal
        self._invariants = invariants = StepInvariantCache(self._prompt)
        self._forward = forward = functools.partial(_forward, dispatch, call.forward, inputs, invariants, halves_equal)
        with own_stream(call.device), dispatch.rehearsing():
            warm = forward()
        self._output = output = tree_map_only(Tensor, torch.empty_like, warm)
        del warm
        give_back_memory(call.device)  # The graphs' pool cannot reuse what the warm-up left cached.
        self._refresh_weights, self._refresh = (
            capture(refresh, call.device) if count else refresh
            for refresh, count in zip((invariants.refresh_weights, invariants.refresh), invariants.counts, strict=True)
        )
        self._step = capture(lambda: fill(tensors_in(output), tensors_in(forward())), call.device)
        self._steady: Hashable = None
        self._invariants_for: Hashable = None
        self._mistrusted: Hashable = None

    def __call__(self, call: Call) -> Any:
        """The result lies in a buffer that the next call overwrites. None if the halves were wrongly held equal."""
        probably_same = (
            call.prompt is not None and call.prompt == self._invariants_for and call.prompt != self._mistrusted
        )
        doubts = [(call.inputs["prompt"] != self._prompt).any()] if probably_same else []
        doubts += [call.halves_differ()] if self._halves_equal else []
        wrong = Later(functools.reduce(torch.logical_or, doubts)) if doubts else None
        fill(self._inputs, tensors_in(call.inputs))
        if call.steady is None or call.steady != self._steady:
            self._refresh_weights()
        if not probably_same:
            self._refresh()
        self._steady, self._invariants_for = call.steady, call.prompt
        # The step is queued before the comparisons are read, so that the card never waits for Python.
        self._step()
        if wrong is not None and wrong.value():
            if self._halves_equal and doubts[-1]:
                return None
            self._mistrusted = call.prompt
            self._refresh()
            self._step()
        return self._output


def _forward(
    dispatch: Dispatch,
    forward: Callable[[Any], Any],
    inputs: dict[str, Any],
    invariants: StepInvariantCache,
    halves_equal: bool,
) -> Any:
    return dispatch.run(lambda: forward(fresh(inputs)), invariants, halves_equal)
