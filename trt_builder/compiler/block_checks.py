"""Whole blocks, run by an engine's choices, beside the host's own."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import BuildFailed
from ..core.precisions import PRECISIONS
from ..core.tree_spec import tensors_in
from ..cuda.timing import Timer, copies_for
from ..cuda.torch_api import tree_map, tree_map_only
from ..models import accuracy
from ..runtime.engine import Engine
from ..runtime.unet.by_block import attached
from ..runtime.unet.dispatch import UNetDispatch
from ..store.manifest import Choice
from ..weights.seeded import seeded_tensor
from .context import BuildContext
from .shape_analysis import BlockCall, ShapeAnalysis


def check_blocks(context: BuildContext, choices: Sequence[Choice]) -> float:
    """Compare every kind of block with the host's, on its exact plans and on its ranged ones. Returns the worst."""
    if not isinstance(context.analysis, ShapeAnalysis):  # The host compares a traced block, on its real arguments.
        return max((choice.error for choice in choices), default=0.0)
    engine, shapes = Engine(choices, context.plan), [context.spec.call]
    if any(choice.plan and not choice.exact for choice in choices):
        shapes.append(replace(context.spec.corners[0], tokens=context.spec.call.tokens))
    calls = [call for shape in shapes for call in context.analysis.block_calls(shape)]
    return max([_check(context, engine, call) for call in calls] or [choice.error for choice in choices])


def host_timer(context: BuildContext, call: BlockCall) -> Timer:
    """Return a timer of the host's own block, with its weights laid out as the host has them."""
    block, arguments = context.seeded_block(call.block, torch.contiguous_format), _arguments(context, call)
    count = copies_for(sum(weight.nbytes for weight in block.parameters()))
    blocks = [block, *(copy.deepcopy(block) for _ in range(count - 1))]
    return Timer([functools.partial(_call, block, arguments) for block in blocks], context.device)


def _check(context: BuildContext, engine: Engine, call: BlockCall) -> float:
    block, arguments = context.seeded_block(call.block), _arguments(context, call)

    def forward(given: Any) -> list[Tensor]:
        return _call(block, tree_map_only(Tensor, torch.clone, given))  # Some blocks write into their inputs.

    with attached(UNetDispatch(engine, {block: call.kind}, context.dtype), context.family, [block]):
        ours = forward(arguments)
    by_image = len({len(tensor) for tensor in tensors_in(arguments)}) == 1
    truth = (accuracy.in_float32_by_image if by_image else accuracy.in_float32)(forward, arguments)
    verdict = accuracy.judge(ours, lambda: forward(arguments), truth, PRECISIONS[context.spec.precision].block_limit)
    context.free_memory()
    if not verdict.passed:
        raise BuildFailed(f"Against the host's own {call.block}, the engine gave {verdict}. Try the 'torch' backend.")
    return verdict.error


def _arguments(context: BuildContext, call: BlockCall) -> Any:
    return tree_map_only(
        Tensor, lambda t: seeded_tensor(tuple(t.shape), t.dtype, context.device, t.ndim), call.arguments
    )


def _call(block: nn.Module, arguments: Any) -> list[Tensor]:
    args, kwargs = tree_map(lambda leaf: leaf, arguments)
    return tensors_in(block(*args, **kwargs))
