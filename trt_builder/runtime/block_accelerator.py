"""The accelerator of a network that runs block by block."""

import functools
from collections.abc import Hashable
from typing import Any

from torch import nn

from ..core.lru import keep_recent
from ..cuda.graphs import LOCK, give_back_memory
from ..models import FAMILIES
from ..models.transformer.blockwise import BlockwiseFamily
from ..store import Manifest
from ..store.manifest import FP8
from .accelerator import Accelerator, set_aside_in
from .blockwise import Blockwise
from .bound_block import BoundBlocks
from .call import Call
from .choice import Chooser
from .dispatch import Dispatch

MAX_DISPATCHES = 4


def accelerator_for(network: nn.Module, chooser: Chooser) -> Accelerator:
    return (BlockAccelerator if FAMILIES[chooser.architecture.family].block_by_block else Accelerator)(network, chooser)


class BlockAccelerator(Accelerator):
    def __init__(self, network: nn.Module, chooser: Chooser) -> None:
        super().__init__(network, chooser)
        fp8 = chooser.preferences.precision == FP8
        self._blocks = BoundBlocks(self._family, chooser.host, chooser.device, chooser.architecture.dtype, fp8)
        self._dispatches: dict[Hashable, Dispatch] = {}
        self._refused: dict[Hashable, str] = {}

    @property
    def holds_memory(self) -> bool:
        return bool(self._blocks.buffers)

    def release(self, plans_too: bool = True) -> None:
        with LOCK:
            held = self.holds_memory
            self._blocks.free_graphs()
            self._blocks.keep_only([])
            self._dispatches.clear()
            super().release(plans_too)
            if held:
                give_back_memory(self.chooser.device)

    def _run_on(self, manifest: Manifest, call: Call) -> Any:
        if refusal := self._refused.get((manifest.written, call.weights)):
            return self._in_pytorch(call, refusal)
        engine, key = self._engines.get(manifest), (manifest.name, manifest.written)
        dispatch = self._dispatches.get(key) or Dispatch(engine, self._family, {}, self.chooser.host, None, call.dtype)
        keep_recent(self._dispatches, key, dispatch, MAX_DISPATCHES)
        assert isinstance(self._family, BlockwiseFamily)
        blocks = list(self._family.find_blocks(self.network).values())
        self._blocks.keep_only(blocks)
        run = Blockwise(self._blocks, self._family, manifest, engine, dispatch, call)
        streamed = self._blocks.prefetcher.streamed
        output = run.run(blocks)
        reasons = [f"{count} blocks ran in PyTorch: {reason}." for reason, count in run.left_out.most_common(3)]
        if run.tally.runs or not reasons:  # A step cache may skip every block.
            self.report.add(manifest, run.tally, replayed=False)
            for note in reasons:
                self.report.note(note)
        else:
            self.report.pytorch[reasons[0]] += 1
        self.report.streamed += self._blocks.prefetcher.streamed - streamed
        self.report.block_replays += run.replays
        if run.out_of_memory:
            self._make_room()
        set_aside = functools.partial(set_aside_in, self._refused, manifest, call)
        self._expect_finite(output, set_aside if self.in_image and run.tally.runs else None)
        return output
