"""A live UNet, which is bound as a whole for one CUDA graph, or block by block between patches."""

import functools
from collections.abc import Hashable
from typing import Any

from torch import nn

from ...core.reasons import Code, Reason
from ...models.unet.family import UNetFamily
from ...weights.formats import is_int8, is_packed
from ..binding import Binding
from ..guards.patches import find_patch
from ..network import MAX_BLOCK_GRAPHS, WHOLE, BoundNetwork, EngineInUse
from .options import option_reader


class BoundUNet(BoundNetwork):
    family: UNetFamily

    def __init__(self, *args: Any) -> None:
        self.unequal_halves: set[Hashable] = set()
        """The keys of calls that looked like CFG batches, and whose halves differed."""
        super().__init__(*args)

    def next_image(self) -> None:
        super().next_image()
        self.can_read = option_reader(self.module, self.host.package)

    def release(self, plans_too: bool = True) -> None:
        self.unequal_halves.clear()
        super().release(plans_too)

    @property
    def has_patched_layers(self) -> bool:
        return WHOLE in self.executor.bindings and bool(self.executor.bindings[WHOLE].obstacle)

    def bind_block(self, block: nn.Module, nested: bool = False) -> Binding | Reason:
        """Ask as the block is entered, because a wrapper may patch it for one call alone."""
        self.executor.code.look()
        return self.executor.bind((block, nested), functools.partial(self._block_binding, block, nested))

    def unknown_blocks(self, binding: Binding, using: EngineInUse) -> int:
        """Count the blocks that an engine lacks. Some engines have no first and last layers, so those do not count."""
        others = (block for block, kind in binding.kinds.items() if kind not in using.engine.kinds)
        return sum(bool(self.family.block(block)) for block in others)

    def _whole_binding(self) -> Binding:
        binding = super()._whole_binding()
        for block in () if binding.obstacle else self.family.find_blocks(self.module).values():
            binding.kinds[block] = self.family.kind(block, self.lender.dtype_of)
        return binding

    def _block_binding(self, block: nn.Module, nested: bool) -> Binding:
        family, host = self.family, self.host
        layers = dict(block.named_modules()) if nested else {path[1:]: x for path, x in family.layers(block)}
        patch = find_patch(layers, host.package) or self._unfit(layers)
        binding = Binding(block, layers, self.lender, patch, MAX_BLOCK_GRAPHS)
        if binding.obstacle:
            return binding
        for each in (layer for layer in layers.values() if layer is block or family.block(layer)):
            binding.kinds[each] = family.kind(each, self.lender.dtype_of) if family.rule(each).accepts(each) else ""
        return binding

    def _unfit(self, layers: dict[str, nn.Module]) -> Reason | None:
        """Return why the parts that are written by hand cannot run these layers. Of all formats, they take INT8."""
        if any(self.host.preferred_attention(layer, {}) for layer in layers.values()):
            return Code.PREFERRED_ATTENTION()
        weights = (w for x in layers.values() for w in x._parameters.values() if w is not None and is_packed(w))
        return None if all(map(is_int8, weights)) else Code.QUANTISED()
