"""Runs a UNet's call as one CUDA graph where nothing is patched and all weights fit, and else block by block."""

from typing import Any, cast

from ...core.errors import is_out_of_memory
from ...core.reasons import Code, Reason
from ..accelerator import Accelerator, Choose
from ..binding import Binding
from ..call import Call
from ..executor import Outcome
from ..report import left_out
from .by_block import BlockRun
from .call import UNetCall
from .network import BoundUNet
from .whole_call import NetworkSegment


class UNetAccelerator(Accelerator):
    network: BoundUNet

    def _run(self, call: Any) -> Any:
        try:
            return self._run_unet(call)
        except RuntimeError as error:
            # Graphs for other sizes may hold what this call needs. Only a plain call can be made again.
            plain = call.forward and not call.patch and self.holds_memory and is_out_of_memory(error)
            if not plain or self.network.has_patched_layers:
                raise
        self.network.executor.make_room()
        return self.in_pytorch(call.original, Code.OUT_OF_MEMORY())

    def _run_unet(self, call: UNetCall) -> Any:
        network, outcome = self.network, Outcome(call.frozen)
        with network.intercepted(None):
            if isinstance(using := self._choose(call), Reason):
                return self.in_pytorch(call.original, using)
            whole = (call.patch or network.bind_whole(call.frozen)) if call.forward else None
            if isinstance(whole, Binding) and using.engine.kinds.isdisjoint(whole.kinds.values()):
                return self.in_pytorch(call.original, Code.NO_BLOCK(Code.OTHER_SETTINGS()))
            if isinstance(refusal := self._usable(using), Reason):
                return self.in_pytorch(call.original, refusal)
            if isinstance(whole, Binding) and whole.lease().fits():
                if unknown := network.unknown_blocks(whole, using):
                    self.report.remark(left_out(unknown, Code.OTHER_SETTINGS()))
                output = network.executor.run(NetworkSegment(whole, call, using, self.in_image), outcome)
                return self._record(output, using, outcome, whole=True)
        if isinstance(whole, Binding):
            whole.graphs.clear()
        because = whole if isinstance(whole, Reason) and whole.code is not Code.OFFLOADED else None
        return self._by_block(call.original, lambda: using, outcome, because)

    def _block_run(self, choose: Choose, outcome: Outcome) -> BlockRun:
        return BlockRun(self.network, choose, outcome)

    def _obstacle(self, call: Call) -> Reason | None:
        return super()._obstacle(call) if cast(UNetCall, call).is_usual else Code.NOT_A_UNET_CALL()
