"""Shape analysis of a UNet: which parts it runs, and at which shapes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.tactic import shapes_of
from ..core.profiles import CallShape
from ..core.tree_spec import tensors_in
from ..cuda.torch_api import tree_map
from ..graph.part import Part, Tensors
from ..models.unet.family import UNetFamily
from ..models.unet.run import Run
from ..runtime.unet.by_block import attached
from ..store import Spec
from ..store.manifest import ATTENTION, IN_PARTS, PYTORCH, Choice, Shapes

# Tracing fixes any axis of length 1. These sizes avoid that at every level, and differ from each other.
EXPORT_CALL = CallShape(batch=2, width=8 * 64 * 3, height=8 * 64 * 5, tokens=77)


@dataclass(frozen=True)
class Use:
    kind: str
    block: str
    part: str
    shapes: Shapes
    optional: bool = False
    """It spans a whole block, whose smaller parts follow."""


@dataclass
class BlockCall:
    """The arguments of one block, with meta tensors, and how many blocks of its kind get the like."""

    kind: str
    block: str
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    count: int = 0


class ShapeAnalysis(Run):
    def __init__(
        self, network: nn.Module, family: UNetFamily, forward: Callable[[CallShape], Any], can_share: bool = False
    ) -> None:
        self._family, self._forward, self._can_share = family, forward, can_share
        self._paths = {block: path for path, block in family.find_blocks(network).items()}
        self._blocks = [module for module in network.modules() if family.block(module)]
        self.kinds = {block: family.kind(block) for block in self._paths}
        self._results: dict[tuple[str, str, Shapes], Tensors] = {}
        self._uses: list[Use] = []
        self._known: dict[tuple[CallShape, bool], list[Use]] = {}

    def shares_halves(self, spec: Spec) -> bool:
        every_block = all(module in self._paths for module in self._blocks)
        return self._can_share and every_block and spec.call.batch % 2 == 0 and not spec.whole_blocks

    def uses(self, call: CallShape, halves_equal: bool = False) -> list[Use]:
        """Return a call's parts in the order of their use, which is the same for every call."""
        if (call, halves_equal) not in self._known:
            self._known[call, halves_equal] = self._run(call, halves_equal)
        return self._known[call, halves_equal]

    def part_named(self, name: str) -> Part:
        return self._family.part(name)

    def to_export(self, choice: Choice) -> tuple[Shapes, list[list[int]] | None]:
        """Return the shapes to export a part at, and the axes to leave open if those are not all but the last."""
        key = choice.kind, choice.part
        return next(use.shapes for use in self.uses(EXPORT_CALL) if (use.kind, use.part) == key), None

    def choices(self, spec: Spec) -> list[Choice]:
        """Return one for each part at its exact shapes, and one for its range. None has a plan yet."""
        smallest, largest = spec.corners
        corners = map(self.uses, (smallest, spec.call, largest))
        first: dict[tuple[Any, ...], Use] = {}
        counts: Counter[tuple[Any, ...]] = Counter()
        for low, use, high in zip(*corners, strict=True):
            spans = {(use.shapes, use.shapes)}
            if not use.optional and use.part != ATTENTION and _is_between(low, use, high):
                spans.add((low.shapes, high.shapes))
            for span in sorted(spans):
                key = use.kind, use.part, use.shapes, *span
                first.setdefault(key, use)
                counts[key] += 1
        for use in self.uses(spec.call, halves_equal=True) if self.shares_halves(spec) else ():
            if (key := (use.kind, use.part, use.shapes, use.shapes, use.shapes)) not in first:
                first[key], counts[key] = use, 1
        choices = [
            Choice(use.kind, use.block, use.part, key[3], use.shapes, key[4], counts[key], _default_tactic(use))
            for key, use in first.items()
        ]
        return sorted(choices, key=lambda choice: not choice.exact)

    def block_calls(self, call: CallShape) -> list[BlockCall]:
        calls: dict[tuple[str, Shapes], BlockCall] = {}

        def record(block: nn.Module, *arguments: Any) -> None:
            key = self.kinds[block], shapes_of(tensors_in(arguments))
            calls.setdefault(
                key, BlockCall(key[0], self._paths[block], tree_map(lambda leaf: leaf, arguments))
            ).count += 1

        hooks = [block.register_forward_pre_hook(record, with_kwargs=True) for block in self._paths]
        used = {use.kind for use in self._run(call, False)}
        for hook in hooks:
            hook.remove()
        return [each for (kind, _), each in calls.items() if kind in used]

    def part(self, part: Part, block: nn.Module, *inputs: Tensor) -> Tensors:
        use = self._record(block, part.name, inputs)
        key = use.kind, use.part, use.shapes
        if key not in self._results:
            self._results[key] = part.function(block, *inputs)
        return self._results[key]

    def prefers(self, part: Part, block: nn.Module, *inputs: Tensor) -> bool:
        self._record(block, part.name, inputs, optional=True)
        return False

    def attention(self, block: nn.Module, heads: int, q: Tensor, k: Tensor, v: Tensor, **hints: Any) -> Tensor:
        self._record(block, ATTENTION, (q, k, v))
        return q

    def from_prompt(self, layer: Any, prompt: Tensor) -> Tensor:
        return torch.empty(*prompt.shape[:-1], layer.out_features, dtype=prompt.dtype, device="meta")

    def from_time(self, layer: nn.Module, embedding: Tensor) -> Tensor:
        return self.from_prompt(layer, embedding)

    def _run(self, call: CallShape, halves_equal: bool) -> list[Use]:
        self._uses, self.halves_equal = [], halves_equal
        with attached(self, self._family, self._paths):
            self._forward(call)
        return self._uses

    def _record(self, block: nn.Module, part: str, inputs: Tensors, optional: bool = False) -> Use:
        self._uses.append(Use(self.kinds[block], self._paths[block], part, shapes_of(inputs), optional))
        return self._uses[-1]


def _is_between(low: Use, use: Use, high: Use) -> bool:
    span = Choice(use.kind, use.block, use.part, low.shapes, use.shapes, high.shapes, 1)
    return (
        low.part == use.part == high.part
        and list(map(len, low.shapes)) == list(map(len, high.shapes))
        and span.covers(use.shapes)
    )


def _default_tactic(use: Use) -> str:
    return IN_PARTS if use.optional else PYTORCH
