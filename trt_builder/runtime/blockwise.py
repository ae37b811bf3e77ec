"""A network call in which the host's Python runs as ever, and each block runs on plans or, alone, in PyTorch."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.plan import shapes_of
from ..core.errors import NotCovered, is_out_of_memory, summary
from ..core.lru import keep_recent
from ..core.tree_spec import flatten, unflatten
from ..cuda.graphs import give_back_memory, own_stream
from ..models import accuracy
from ..models.parts import Run, Tensors, own_forward
from ..models.transformer.blockwise import WHOLE, BlockwiseFamily
from ..models.transformer.whole_block import name_for, options_in, without_options
from ..store import Manifest
from ..store.manifest import PYTORCH
from ..weights.prefetcher import WeightPrefetcher
from .aliasing import aliasing_of, apply_aliasing
from .bound_block import BoundBlock, BoundBlocks
from .buffered import Graph
from .call import Call, tensors_in
from .dispatch import Dispatch, Tally
from .engine import Engine
from .guards.bytecode import entries
from .interception import attached

MAX_CHECKS = 16
MAX_GRAPHS = 8
"""Both for each block."""
# The Python of a block takes up to 3 ms. A longer block hides that, and its graph would only hold memory.
MAX_GRAPH_MS = 3
MAX_GRAPH_BYTES = 128 << 20

log = logging.getLogger(__name__)


class Blockwise(Run):
    def __init__(
        self,
        blocks: BoundBlocks,
        family: BlockwiseFamily,
        manifest: Manifest,
        engine: Engine,
        dispatch: Dispatch,
        call: Call,
    ) -> None:
        self._blocks, self._family, self._manifest = blocks, family, manifest
        self._engine, self._dispatch, self._call = engine, dispatch, call
        self._following: dict[nn.Module, BoundBlock | None] = {}
        self.tally, self.left_out = Tally(), Counter[str]()
        self.replays, self.out_of_memory = 0, False

    def run(self, blocks: list[nn.Module]) -> Any:
        free = [block for block in blocks if "forward" not in vars(block)]
        self.left_out += {"a node has replaced their forward": len(blocks) - len(free)}
        self._following = self._blocks.next_streamed(free)
        with own_stream(self._call.device), attached(self, self._family, free):
            try:
                return self._call.as_given()
            finally:
                self._blocks.prefetcher.finish(keep_slots=bool(self._blocks.buffers))

    def enter(self, forward: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        outer = vars(block).pop("forward", None)
        try:
            return self._enter(forward, block, args, kwargs)
        finally:
            vars(block).update({"forward": outer} if outer else {})

    def _enter(self, forward: Callable[..., Any], block: nn.Module, args: Any, kwargs: Any) -> Any:
        bound, options, key = self._blocks.as_it_is(block), options_in(args, kwargs), None
        try:
            if obstacle := bound.obstacle or self._obstacle(bound, options):
                raise NotCovered(obstacle)
            tree, inputs = flatten(without_options(args, kwargs))
            if bound.kind not in self._engine.kinds:
                raise NotCovered("their settings differ from those of the engine")
            if self._family.rule(block) is WHOLE:
                choice = self._engine.choice(bound.kind, name_for(tree), shapes_of(inputs))
                if choice is None or choice.plan is None:
                    raise NotCovered(self._why_no_plan(bound))
            named = frozenset((name, *entries(value)) for name, value in options.items())
            key = self._manifest.written, self._call.weights, str(tree), *(x.shape for x in inputs), named
            if isinstance(aliasing := bound.checked.get(key), str):
                raise NotCovered(aliasing)
            ours, tally = self._on_plans(forward, block, bound, key, tree, inputs)
            before = [] if aliasing else [tensor.clone() for tensor in inputs]
        except Exception as error:  # The host's own code runs on the replica, and may raise anything.
            self._leave_out(bound, key, error)
        else:
            if not aliasing:
                result = own_forward(block, *args, **kwargs)
                try:
                    self._check(bound, ours, tensors_in(result), tree, before)
                    aliasing = keep_recent(bound.checked, key, aliasing_of(result, inputs, before), MAX_CHECKS)
                except Exception as error:
                    self._leave_out(bound, key, error)
                    return result  # It may have written into its inputs, so it cannot run again.
            self._count(bound, tally)
            return apply_aliasing(aliasing, ours, inputs)
        return own_forward(block, *args, **kwargs)

    def _obstacle(self, bound: BoundBlock, options: dict[Any, Any]) -> str | None:
        if self.out_of_memory:
            return "the card ran out of memory"
        if torch.is_grad_enabled() or torch.is_autocast_enabled():
            return "a node has turned gradients or autocast on"
        code = self._blocks.code(bound.classes)
        if option := code.option_read(options, self._family.idle_options):
            return f"they read a patch or an option ({option})"
        return code.foreign

    def _on_plans(
        self,
        forward: Callable[..., Any],
        block: nn.Module,
        bound: BoundBlock,
        form: Hashable,
        tree: Any,
        inputs: list[Tensor],
    ) -> tuple[Tensors, Tally]:
        dispatch, prefetcher, kind = self._dispatch, self._blocks.prefetcher, bound.kind
        with bound.loaded(prefetcher, inputs[0]) as replica:
            if following := self._following.get(block):
                prefetcher.announce(following.stored())

            def work(*given: Tensor) -> Tensors:
                args, kwargs = unflatten(tree, given)
                dispatch.kinds = {replica: kind}
                return dispatch.alone(lambda run, replica: forward(run, replica, *args, **kwargs), replica)

            key = form, bound.addresses
            if (graph := bound.graphs.get(key)) is None:
                outputs, tally = work(*inputs), dispatch.tally
                if bound.addresses and key not in bound.graphs:
                    graph = keep_recent(bound.graphs, key, self._graph(work, inputs, outputs), MAX_GRAPHS)
                if graph is None:
                    return outputs, tally
            self.replays += 1
            return graph(inputs), graph.tally

    def _graph(self, work: Callable[..., Tensors], inputs: list[Tensor], outputs: Tensors) -> Graph | None:
        short = sum(self._dispatch.tally.ms.values()) < MAX_GRAPH_MS
        if short and self._dispatch.can_be_captured and sum(each.nbytes for each in inputs) < MAX_GRAPH_BYTES:
            try:
                return self._blocks.buffers.graph(self._dispatch, work, inputs, outputs)
            except RuntimeError:
                log.debug("A block runs without a graph", exc_info=True)
        return None

    def _check(self, bound: BoundBlock, ours: Tensors, theirs: list[Tensor], tree: Any, inputs: list[Tensor]) -> None:
        def truth() -> list[Tensor]:
            with bound.loaded(WeightPrefetcher(self._call.device), inputs[0]) as replica:
                args, kwargs = unflatten(tree, [tensor.clone() for tensor in inputs])
                return tensors_in(accuracy.in_float32(lambda a, k: own_forward(replica, *a, **k), args, kwargs))

        accuracy.require_of_each(ours, theirs, truth, accuracy.block_limit_for(self._manifest.spec.precision))

    def _count(self, bound: BoundBlock, tally: Tally) -> None:
        self.tally.add(tally)
        if tally.runs.keys() == {PYTORCH}:
            self.left_out[self._why_no_plan(bound)] += 1

    def _why_no_plan(self, bound: BoundBlock) -> str:
        choices = [choice for choice in self._manifest.choices if choice.kind == bound.kind and not choice.plan]
        causes = [cause for choice in choices for cause in choice.rejected.values()]
        return causes[0].rstrip(".") if causes else "no plan is faster at their shapes, or none is built yet"

    def _leave_out(self, bound: BoundBlock, key: Hashable, error: Exception) -> None:
        if "Interrupt" in type(error).__name__:  # Some hosts cancel from within a layer, by an ordinary exception.
            raise error
        log.debug("A block was left out", exc_info=True)
        reason = str(error) if isinstance(error, NotCovered) else f"they were set aside. {summary(error).rstrip('.')}"
        if is_out_of_memory(error):
            self.out_of_memory, reason = True, "the card ran out of memory"
            error.__traceback__ = None
            self._blocks.free_graphs()
            give_back_memory(self._call.device)
        elif key is not None:
            keep_recent(bound.checked, key, reason, MAX_CHECKS)
        self.left_out[reason] += 1
