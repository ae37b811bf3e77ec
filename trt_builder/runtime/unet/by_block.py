"""A UNet's call in which the host's Python runs as ever, and each block runs on plans or, alone, in PyTorch.

That Python may depend on the step and keep state, so nothing here ever runs it a second time.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import NotCovered
from ...core.reasons import Code, Reason
from ...cuda.timeline import CALL_OUTS, PYTORCH
from ...graph.part import Tensors
from ...models.layers import own_forward
from ...models.unet.family import UNetFamily
from ...models.unet.run import Piece, Run
from ..binding import Binding
from ..executor import Outcome
from ..interception import OurForward, with_forwards
from ..network import EngineInUse
from .dispatch import outside_autocast
from .network import BoundUNet
from .piece import BlockPiece


def attached(run: Run, family: UNetFamily, blocks: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Have some blocks compute through `run`."""
    return with_forwards({block: OurForward.on(block, run.enter, family.rule(block).forward) for block in blocks})


class BlockRun(Run):
    def __init__(self, network: BoundUNet, choose: Callable[[], EngineInUse | Reason], outcome: Outcome) -> None:
        """`choose` is called once, when the first block is."""
        self._network, self._choose, self._outcome = network, choose, outcome
        self.using: EngineInUse | Reason | None = None
        self._bindings: dict[nn.Module, Binding] = {}
        """Of the blocks that have been entered."""

    def enter_block(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        network = self._network
        try:
            binding = self._bind(block)
        except NotCovered as error:
            # Some engines have no choices for a UNet's first and last layers.
            if error.reason.code is not Code.OTHER_SETTINGS or network.family.rule(block).path is None:
                self._outcome.left_out[error.reason] += 1
        else:
            self._bindings[block] = binding
            with network.executor.timeline.on(CALL_OUTS):  # Patches run between its pieces.
                return network.family.rule(block).forward(self, block, *args, **kwargs)
        with network.executor.timeline.on(PYTORCH):
            return own_forward(block, *args, **kwargs)

    def finish(self) -> None:
        pass

    def piece(self, function: Piece, block: nn.Module, *inputs: Tensor, layers: tuple[str, ...] = ("",)) -> Tensors:
        def run(*given: Tensor) -> Tensors:
            assert isinstance(self.using, EngineInUse)
            segment = BlockPiece(self._bindings[block], function, given, layers, self.using)
            return self._network.executor.run(segment, self._outcome)

        return outside_autocast(run, self._network.host.autocast, inputs)

    def weights_of(self, block: nn.Module) -> AbstractContextManager[None]:
        return self._bindings[block].lease().in_layers()

    def can_join(self, block: nn.Module) -> bool:
        try:
            binding = self._bind(block, nested=True)
        except NotCovered:
            return False
        if fits := binding.lease().fits():  # Else all of their weights would be on their way at once.
            self._bindings[block] = binding
        return fits

    def can_read(self, option: str) -> bool:
        return self._network.can_read(option)

    def attends_as(self, options: dict[str, Any]) -> bool:
        return isinstance(self.using, EngineInUse) and self._network.host.attention(options) == self.using.attention

    def _bind(self, block: nn.Module, nested: bool = False) -> Binding:
        network, using = self._network, self.using or self._choose()
        self.using = using
        if isinstance(using, Reason) or network.executor.out_of_memory:
            raise NotCovered(using if isinstance(using, Reason) else Code.OUT_OF_MEMORY())
        if torch.is_grad_enabled() or (torch.is_autocast_enabled() and not network.host.autocast):
            raise NotCovered(Code.AUTOCAST())
        if isinstance(binding := network.bind_block(block, nested), Reason):
            raise NotCovered(binding)
        if not using.engine.kinds.issuperset(binding.kinds.values()):
            raise NotCovered(Code.OTHER_SETTINGS())
        return binding
