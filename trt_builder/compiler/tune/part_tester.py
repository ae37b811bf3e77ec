"""Trying the tactics for one part, on seeded weights and inputs."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backends import triton
from ...backends.attention.inputs import finished
from ...backends.attention.lossy import USUAL_SPARSITIES
from ...backends.tactic import SPARSE, Tactic, heads_of, shapes_of
from ...core.open_sizes import Symbols
from ...core.precisions import PRECISIONS
from ...cuda.timing import Timer, copies_for
from ...graph.block import Step
from ...graph.call_outs import CallOut
from ...kernels.attention.operands import Operand, Operands
from ...models import accuracy
from ...models.layers import attend
from ...runtime.block.attention import Attention
from ...runtime.unet.invariants import StepInvariantCache
from ...store.manifest import Choice, PlanRecord
from ...weights.seeded import seeded_tensor
from ..context import BuildContext
from ..traces import BlockTraces

_TILE = 256
_ANY_FINITE = 10.0
Runner = Callable[[Any], Sequence[Tensor]]
"""Runs the part on the tester's inputs, with the weights of the block that it is given."""


class PartTester:
    def __init__(self, context: BuildContext, choice: Choice) -> None:
        self._context, self._part = context, context.part(choice)
        self._block = context.seeded_block(choice.block)
        self._heads = 0 if self._part else heads_of(choice, self._block)
        count = len(choice.usual)
        dtypes = self._part.dtypes_of(count, context.dtype) if self._part else [context.dtype] * count
        self._operands: Operands | None = None
        if self._part or not isinstance(context.analysis, BlockTraces):
            self._inputs = [seeded_tensor(choice.usual[at], dtypes[at], context.device, at + 1) for at in range(count)]
        else:
            self._operands = _seeded_operands(*context.analysis.attentions(choice)[0], context.device)
            self._inputs = self._finished()

    @functools.cached_property
    def _truth(self) -> Sequence[Tensor]:
        batched = self._part.batched if self._part else None
        inputs = self._inputs[:batched]
        rest, function = self._inputs[len(inputs) :], functools.partial(self._function, self._block)
        if not inputs:
            return accuracy.in_float32(function, *rest)
        return accuracy.in_float32_by_image(lambda *some: function(*some, *rest), *inputs)

    @functools.cached_property
    def _blocks(self) -> list[nn.Module]:
        weights = self._part.weights(self._block).values() if self._part else ()
        count = copies_for(sum(weight.nbytes for weight in self._block.parameters())) if weights else 1
        return [self._block, *(copy.deepcopy(self._block) for _ in range(count - 1))]

    def in_pytorch(self, block: nn.Module) -> Sequence[Tensor]:
        return self._function(block, *self._inputs)

    def runner(self, tactic: Tactic, record: PlanRecord | None) -> Runner:
        part, inputs = self._part, self._inputs
        if self._operands and tactic.approximate:
            given, sparsity = self._operands, USUAL_SPARSITIES[0] if tactic.method == SPARSE else None
            return lambda block: [tactic.attend_to(given, sparsity).flatten(2)]
        if part is None:
            return lambda block: [self._attend(tactic.attend, *(self._finished() if self._operands else inputs))]
        if record:
            kernel = self._context.plan(tactic.name, record).kernel(shapes_of(part.operands(self._block, inputs)))
            return lambda block: kernel(part.operands(block, inputs))
        if tactic.toolkit is None or part.fused is None:
            return self.in_pytorch
        if not triton.fits(inputs):
            raise NotImplementedError("The tensors are too large for our kernels.")
        # As in a step, where what depends on the weights alone has been computed before.
        function, toolkit = part.fused, tactic.toolkit({}, StepInvariantCache(inputs[0]).from_weights)
        return lambda block: function(toolkit, block, *inputs)

    def tuned(self, tactic: Tactic, record: PlanRecord) -> PlanRecord:
        """Return a plan with the cache that makes its plan fastest here."""
        assert tactic.tune is not None
        run = functools.partial(self.runner(tactic, replace(record, cache=None)), self._block)
        return replace(record, cache=self._context.staging.add(tactic.tune(run, self._context.device), ".cache"))

    def check(self, runner: Runner, tactic: Tactic) -> accuracy.Verdict:
        # On seeded inputs a sparse attention is far from the exact one. It is judged at its first real call.
        limit = _ANY_FINITE if tactic.method == SPARSE else PRECISIONS[tactic.precision].block_limit
        return accuracy.judge(runner(self._block), lambda: self.in_pytorch(self._block), self._truth, limit)

    def timer(self, runner: Runner) -> Timer:
        self._context.free_memory()
        return Timer([functools.partial(runner, block) for block in self._blocks], self._context.device)

    def meet_other_lengths(self, tactic: Tactic) -> None:
        """Have cuDNN compile its kernels for lengths that fill its tiles and for those that do not. CUDA keeps them."""
        if not (tactic.attend and tactic.prepares_each_shape and self._context.spec.traced):
            return
        q, k, v, *mask = self._inputs
        whole = (-(-each.shape[1] // _TILE) * _TILE for each in (q, k))
        for queries, keys in itertools.product(*((length, length - 1) for length in whole)):
            q, k, v = (x.new_zeros(len(x), n, x.shape[2]) for x, n in ((q, queries), (k, keys), (v, keys)))
            with suppress(RuntimeError):  # It only spares the host a wait.
                tactic.attend(q, k, v, self._heads, *(x.new_ones(len(x), keys) for x in mask))

    def _function(self, block: Any, *inputs: Tensor) -> Sequence[Tensor]:
        if self._part:
            return self._part.function(block, *inputs)
        return [self._attend(attend, *inputs)]

    def _attend(self, function: Any, *inputs: Tensor) -> Tensor:
        return function(*inputs[:3], self._heads, *inputs[3:])

    def _finished(self) -> list[Tensor]:
        """Return the inputs of an exact attention. The lossy ones do this work too, so it counts in their times."""
        assert self._operands is not None
        q, k, v, mask = self._operands
        masks = [] if mask is None else [mask.expand(len(v), -1)]
        return [*(x.flatten(2) for x in (finished(q), finished(k), v)), *masks]


def _seeded_operands(step: Step, symbols: Symbols, device: torch.device) -> Operands:
    """Return an attention's operands, with norms and rotations that keep its scores of a usual size."""

    def usual(own: Operand) -> Operand:
        factors, weight = (None if x is None else 1 + 0.1 * x for x in (own.factors, own.weight))
        table = None if own.table is None else F.normalize(own.table, dim=-1)
        return replace(own, factors=factors, weight=weight, table=table)

    seeds = itertools.count(1)
    inputs = step.inputs(symbols, lambda shape, dtype: seeded_tensor(shape, dtype, device, next(seeds)))
    given = Attention(cast(CallOut, step.what), inputs).given
    return given._replace(q=usual(given.q), k=usual(given.k))
