"""Runs the calls of one network on engines where that is right, and in PyTorch where it is not."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch

from ..core.errors import NoEngineFits, NotFinite, is_out_of_memory, summary
from ..core.lru import keep_recent
from ..core.policy import STOP
from ..core.reasons import Code, Reason
from ..core.tree_spec import tensors_in
from ..cuda.graphs import LOCK, keep_in_order
from ..cuda.timeline import PYTORCH
from ..cuda.torch_api import autocast_dtype
from ..models.traced import TracedFamily
from .binding import Binding
from .block.prompt_work import InputsChanged
from .block.run import TracedRun
from .block.whole_call import WholeTracedCall, pure_blocks
from .call import Call
from .executor import MAX_VERDICTS, Outcome
from .guards.finite import FiniteCheck, SetAside
from .interception import unfused, wider_slices
from .network import BoundNetwork, EngineInUse
from .preloading import load_in_background
from .report import Report
from .selection import EngineSelector

Choose = Callable[[], EngineInUse | Reason]
log = logging.getLogger(__name__)


class Accelerator:
    def __init__(self, network: BoundNetwork, selector: EngineSelector) -> None:
        self.network, self.selector = network, selector
        self.report = Report()
        """Of the current image, or the last one."""
        self.in_image = False
        self.suspended: Reason | None = None
        """Why the rest of this image runs in PyTorch."""
        self._finite = FiniteCheck()

    def __deepcopy__(self, memo: Any) -> "Accelerator":
        """Stay one object, which belongs to its network and not to whatever holds it."""
        return self

    @property
    def holds_memory(self) -> bool:
        return self.network.executor.holds_memory

    def load_ahead(self) -> None:
        load_in_background(self.network, self.selector.target.store, self.selector.likely_engine)

    def next_image(self) -> None:
        self.report, self.suspended, self._finite = Report(), None, FiniteCheck()
        self.network.next_image()
        self.selector.next_image()

    @contextmanager
    def image(self) -> Iterator[None]:
        """Mark one image, for hosts that know its end. Each result is then checked one call late, without a stall."""
        if self.in_image:
            yield
            return
        self.next_image()
        self.in_image, network = True, self.network
        network.open_images += 1
        try:
            yield
            network.prompt_work.verify(to_the_end=True)
            self._finite.read(self.report)
        except BaseException as error:
            network.host.after_error(error)
            raise
        finally:
            self.in_image, self._finite = False, FiniteCheck()
            network.open_images -= 1
            if not network.open_images:
                network.prompt_work.end_image()
                network.lender.end_image(network.module)

    def render(self, work: Callable[[], Any], before_retry: Callable[[], None] = lambda: None) -> Any:
        """Make one image that can be started again. If engines spoil it, or leave no room, PyTorch makes it."""
        if self.in_image:
            return work()
        try:
            with self.image():
                return work()
        except InputsChanged:
            before_retry()
            return self.render(work, before_retry)
        except NotFinite as error:
            reason = error.reason
            if self.selector.preferences.when_no_engine_fits == STOP:
                raise
        except RuntimeError as error:
            if not (is_out_of_memory(error) and self.holds_memory):
                raise
            reason = Code.OUT_OF_MEMORY()
            self.network.executor.make_room()
        before_retry()
        with self.image():
            self.suspended = reason
            return work()

    def run(self, call: Call) -> Any:
        with LOCK, self.network.executor.timeline.on(PYTORCH), self.selector.timing(call.shape):
            keep_in_order(call.device)
            return self._run(call)

    def run_around(self, work: Callable[[], Any], like: Callable[[], Call | Reason]) -> Any:
        """Run another pack's `work`, which may call the network or its blocks. `like` gives a call of its shape."""

        def choose() -> EngineInUse | Reason:
            return call if isinstance(call := like(), Reason) else self._usable(self._choose(call))

        with LOCK, self.network.executor.timeline.on(PYTORCH):
            return self._by_block(work, choose, Outcome(), Code.CALLED_BY_A_NODE())

    def in_pytorch(self, work: Callable[[], Any], reason: Reason) -> Any:
        """Run and record a call that uses no engine."""
        self.allow(reason)
        with self.network.executor.timeline.on(PYTORCH), self.network.intercepted(None):
            output = work()
        self.report.fallbacks[reason] += 1
        self.network.ran_on_plans = False
        return self._expect_finite(output, None)

    def allow(self, reason: Reason) -> None:
        """Raise if the user wants no PyTorch. Running out of memory says nothing of the engine, and is let through."""
        if self.selector.preferences.when_no_engine_fits == STOP and reason.code is not Code.OUT_OF_MEMORY:
            raise NoEngineFits(f"{reason.sentence} To run in PyTorch instead, change when_no_engine_fits.")

    def _run(self, call: Call) -> Any:
        def choose() -> EngineInUse | Reason:
            return self._usable(self._choose(call))

        with self.network.intercepted(None):
            if isinstance(using := choose(), Reason) and not self.selector.order_for(None):
                return self.in_pytorch(call.original, using)
            family, module = cast(TracedFamily, self.network.family), self.network.module
            with unfused(family, module), nullcontext() if isinstance(using, Reason) else wider_slices(family, module):
                if call.pure and isinstance(using, EngineInUse):
                    return self._run_pure(call, using, choose)
                return self._by_block(call.original, choose, Outcome(), None)

    def _run_pure(self, call: Any, using: EngineInUse, choose: Choose) -> Any:
        """Run block by block, and as one segment once a shape comes again. A detailer's crops never do."""
        whole, outcome, key = self.network.bind_whole(), Outcome(), (using.id, call.pure.input.shape, call.weights)
        if isinstance(whole, Binding) and (blocks := whole.blocks.get(key)) and whole.lease().fits():
            segment = WholeTracedCall(whole, blocks, call, using)
            if segment.refusal_key not in segment.refusals:
                return self._record(self.network.executor.run(segment, outcome), using, outcome, whole=True)
        output = self._by_block(call.original, choose, outcome, None)
        if isinstance(whole, Binding) and not outcome.left_out:
            keep_recent(whole.blocks, key, pure_blocks(outcome.traces), MAX_VERDICTS)
        return output

    def _block_run(self, choose: Choose, outcome: Outcome) -> Any:
        """Return what takes the blocks of one call."""
        return TracedRun(self.network, self.selector, choose, outcome)

    def _by_block(self, work: Callable[[], Any], choose: Choose, outcome: Outcome, because: Reason | None) -> Any:
        run = self._block_run(choose, outcome)
        try:
            with self.network.intercepted(run.enter_block) as replaced:
                output = work()
        finally:
            self.network.lender.end_call(self.holds_memory)
        self.network.prompt_work.verify()
        run.finish()
        if run.using is None and (because == Code.CALLED_BY_A_NODE() or not replaced):  # A step cache may skip all.
            return output
        outcome.left_out += {Code.FORWARD_REPLACED(): replaced}
        if because and isinstance(run.using, EngineInUse):
            self.report.remark(Code.BLOCK_BY_BLOCK(because))
        return self._record(output, run.using, outcome, whole=False)

    def _record(self, output: Any, using: EngineInUse | Reason | None, outcome: Outcome, whole: bool) -> Any:
        """Count a call, which is the engine's if a plan or a CUDA graph of that has run."""
        if isinstance(using, EngineInUse) and (outcome.tally.plan_runs or outcome.replays or outcome.reused):
            if using.manifest.name not in self.report.engines and (caches := using.engine.new_caches()):
                log.info("TRT Builder: TensorRT compiled the kernels of %s again. They are kept.", using.manifest.name)
                self.selector.target.store.replace_caches(using.manifest.name, caches)
            self.report.add(using.manifest, outcome, whole)
            self.network.ran_on_plans = not outcome.left_out
            if self.network.executor.out_of_memory:
                self.report.remark(Code.OUT_OF_MEMORY())
            elif using.engine.can_be_captured and not using.can_be_captured:
                self.report.remark(Code.ATTENTION_NOT_CAPTURED())
            return self._expect_finite(output, functools.partial(self._set_aside, using))
        reason = next((reason for reason, _ in outcome.left_out.most_common(1)), Code.NO_PLAN())
        bare = whole or isinstance(using, Reason) or reason.code is Code.OUT_OF_MEMORY
        return self.in_pytorch(lambda: output, reason if bare else Code.NO_BLOCK(reason))

    def _choose(self, call: Call) -> EngineInUse | Reason:
        if reason := self.suspended or self._obstacle(call):
            return reason
        try:
            chosen = self.selector.choose(call.shape)
        except OSError as error:
            return Code.STORE_UNREADABLE(summary(error))
        return (
            chosen
            if isinstance(chosen, Reason)
            else EngineInUse(self.network, chosen, self.selector.target.store, call)
        )

    def _usable(self, using: EngineInUse | Reason) -> EngineInUse | Reason:
        return using if isinstance(using, Reason) else self.network.refusals.get(using.refusal_key, using)

    def _obstacle(self, call: Call) -> Reason | None:
        network = self.network
        allowed = (None, call.dtype) if network.host.autocast else (None,)
        if call.dtype != getattr(torch, network.dtype) or autocast_dtype(call.device.type) not in allowed:
            return Code.OTHER_DTYPE(network.dtype)
        if call.device != network.device:
            return Code.OTHER_DEVICE(call.device, network.device)
        if torch.is_grad_enabled():
            return Code.GRADIENTS()
        return Code.OUT_OF_MEMORY() if network.executor.out_of_memory else None

    def _set_aside(self, using: EngineInUse, cause: Reason) -> Reason:
        reason = self.network.refusals[using.refusal_key] = Code.ENGINE_SET_ASIDE(using.manifest.name, cause)
        log.warning("TRT Builder: %s", reason.sentence)
        return reason

    def _expect_finite(self, output: Any, set_aside: SetAside | None) -> Any:
        self._finite.add(tensors_in(output), set_aside if self.in_image else None, self.report)
        if not self.in_image:
            self._finite.read(self.report)
        return output
