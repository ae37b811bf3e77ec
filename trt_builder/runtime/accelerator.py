"""Runs the calls of one network on engines where that is right, and in PyTorch where it is not."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import NoEngineFits, NotFinite, is_out_of_memory, summary
from ..core.policy import STOP
from ..core.tree_spec import tensors_in
from ..cuda.graphs import LOCK, keep_in_order
from ..cuda.timeline import PYTORCH
from ..cuda.torch_api import autocast_dtype
from ..weights.lease import Lender
from ..weights.resident import OFFLOADED, ResidentWeights
from .binding import Binding
from .block.run import TracedRun
from .call import Call
from .engine import OTHER_SETTINGS
from .executor import OUT_OF_MEMORY, Outcome
from .guards.finite import FiniteCheck
from .network import BoundNetwork, EngineInUse
from .preloading import load_in_background
from .report import Report, as_sentence
from .selection import EngineSelector
from .unet.by_block import BlockRun
from .unet.whole_call import NetworkSegment

_BY_ITSELF = "a node calls them by itself"
log = logging.getLogger(__name__)


class Accelerator:
    def __init__(self, network: BoundNetwork, selector: EngineSelector) -> None:
        self.network, self.selector = network, selector
        self.report = Report()
        """Of the current image, or the last one."""
        self.in_image = False
        self.suspended: str | None = None
        """Why the rest of this image runs in PyTorch."""
        self._finite = FiniteCheck()

    @classmethod
    def of(cls, module: nn.Module, selector: EngineSelector, lender: Lender | None = None) -> "Accelerator":
        target = selector.target
        lender = lender or ResidentWeights(target.host, target.device)
        return cls(BoundNetwork(module, target.architecture, target.host, target.device, lender), selector)

    def __deepcopy__(self, memo: Any) -> "Accelerator":
        """It belongs to its network, not to whatever holds it."""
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
        """For hosts that know where an image ends. Each result is then checked one call late, without a stall."""
        if self.in_image:
            yield
            return
        self.next_image()
        self.in_image, network = True, self.network
        network.open_images += 1
        try:
            yield
            self._finite.read(self.report)
        except BaseException as error:
            network.host.after_error(error)
            raise
        finally:
            self.in_image, self._finite = False, FiniteCheck()
            network.open_images -= 1
            if not network.open_images:
                network.lender.end_image(network.module)

    def render(self, work: Callable[[], Any], before_retry: Callable[[], None] = lambda: None) -> Any:
        """One image, for hosts that can start it again. If engines spoil it, or leave no room, PyTorch makes it."""
        if self.in_image:
            return work()
        try:
            with self.image():
                return work()
        except NotFinite as error:
            reason = str(error)
            if self.selector.preferences.when_no_engine_fits == STOP:
                raise
        except RuntimeError as error:
            if not (is_out_of_memory(error) and self.holds_memory):
                raise
            reason = as_sentence(OUT_OF_MEMORY)
            self.network.executor.make_room()
        before_retry()
        with self.image():
            self.suspended = reason
            return work()

    def run(self, call: Call) -> Any:
        with LOCK, self.network.executor.timeline.on(PYTORCH):
            keep_in_order(call.device)
            try:
                return self._run(call)
            except RuntimeError as error:
                # Graphs for other sizes may hold what this call needs. Only a plain call can be made again.
                plain = call.forward and not call.patch and self.holds_memory and is_out_of_memory(error)
                if not plain or self.network.has_patched_layers:
                    raise
            self.network.executor.make_room()
            return self.in_pytorch(call.as_given, as_sentence(OUT_OF_MEMORY))

    def run_around(self, work: Callable[[], Any], like: Callable[[], Call | str]) -> Any:
        """Run another pack's `work`, which may call the network or its blocks. `like` gives a call of its shape."""

        def choose() -> EngineInUse | str:
            return call if isinstance(call := like(), str) else self._usable(self._choose(call))

        with LOCK, self.network.executor.timeline.on(PYTORCH):
            return self._by_block(work, choose, Outcome(), _BY_ITSELF)

    def in_pytorch(self, work: Callable[[], Any], reason: str) -> Any:
        """Run and record a call that uses no engine."""
        self.allow(reason)
        with self.network.executor.timeline.on(PYTORCH), self.network.intercepted(None):
            output = work()
        self.report.pytorch[reason] += 1
        return self._expect_finite(output, None)

    def allow(self, reason: str) -> None:
        """Raise if the user wants no PyTorch. Running out of memory says nothing of the engine, and is let through."""
        if self.selector.preferences.when_no_engine_fits == STOP and reason != as_sentence(OUT_OF_MEMORY):
            raise NoEngineFits(f"{reason} To run in PyTorch instead, change when_no_engine_fits.")

    def _run(self, call: Call) -> Any:
        network, outcome = self.network, Outcome(call.alone)
        with network.intercepted(None):
            using = self._choose(call)
            if network.family.block_by_block:
                if isinstance(reason := self._usable(using), str) and not self.selector.order_for(None):
                    return self.in_pytorch(call.as_given, reason)
                return self._by_block(call.as_given, lambda: self._usable(self._choose(call)), outcome, None)
            if isinstance(using, str):
                return self.in_pytorch(call.as_given, using)
            whole = (call.patch or network.bind_whole(call.alone)) if call.forward else None
            if obstacle := self._obstacle_for(using, call, whole):
                return self.in_pytorch(call.as_given, obstacle)
            if isinstance(whole, Binding) and whole.lease().fits():
                if unknown := using.unknown_blocks(whole):
                    self.report.note(f"{unknown} blocks ran in PyTorch: {OTHER_SETTINGS}.")
                output = network.executor.run(NetworkSegment(whole, call, using, self.in_image), outcome)
                return self._record(output, using, outcome, whole=True)
        if isinstance(whole, Binding):
            whole.graphs.clear()
        because = whole if isinstance(whole, str) and whole != OFFLOADED else None
        return self._by_block(call.as_given, lambda: using, outcome, because)

    def _by_block(
        self, work: Callable[[], Any], choose: Callable[[], EngineInUse | str], outcome: Outcome, because: str | None
    ) -> Any:
        network, traced = self.network, self.network.family.block_by_block
        run = TracedRun(network, self.selector, choose, outcome) if traced else BlockRun(network, choose, outcome)
        try:
            with network.intercepted(run.enter_block) as replaced:
                output = work()
        finally:
            network.lender.end_call(self.holds_memory)
        if isinstance(run, TracedRun):
            run.finish()
        if run.using is None and (because == _BY_ITSELF or not replaced):  # A step cache may skip every block.
            return output
        outcome.left_out += {"a node has replaced their forward": replaced}
        if because and isinstance(run.using, EngineInUse):
            self.report.note(f"Python ran between the blocks, because {because}.")
        return self._record(output, run.using, outcome, whole=False)

    def _record(self, output: Any, using: EngineInUse | str | None, outcome: Outcome, whole: bool) -> Any:
        """The call is the engine's if a plan or a CUDA graph of its ran."""
        if isinstance(using, EngineInUse) and (outcome.tally.plan_runs or outcome.replays):
            if using.manifest.name not in self.report.engines and (caches := using.engine.new_caches()):
                log.info("TRT Builder: TensorRT compiled the kernels of %s again. They are kept.", using.manifest.name)
                self.selector.target.store.replace_caches(using.manifest.name, caches)
            self.report.add(using.manifest, outcome, whole)
            if self.network.executor.out_of_memory:
                self.report.note(as_sentence(OUT_OF_MEMORY))
            elif using.engine.can_be_captured and not using.can_be_captured:
                self.report.note("The plans ran without CUDA graphs, which cannot hold the attention that is set.")
            return self._expect_finite(output, functools.partial(self._set_aside, using))
        cause = next((cause for cause, _ in outcome.left_out.most_common(1)), "no plan is faster, or none is built yet")
        bare = whole or isinstance(using, str) or cause == OUT_OF_MEMORY
        return self.in_pytorch(lambda: output, as_sentence(cause if bare else f"no block can run on plans: {cause}"))

    def _choose(self, call: Call) -> EngineInUse | str:
        if reason := self.suspended or self._obstacle(call):
            return reason
        try:
            chosen = self.selector.choose(call.shape)
        except OSError as error:
            return f"The store could not be read. {summary(error)}"
        return (
            chosen if isinstance(chosen, str) else EngineInUse(self.network, chosen, self.selector.target.store, call)
        )

    def _usable(self, using: EngineInUse | str) -> EngineInUse | str:
        return using if isinstance(using, str) else self._refusal(using) or using

    def _refusal(self, using: EngineInUse) -> str | None:
        refusal = self.network.refusals.get(using.refusal_key)
        return refusal and as_sentence(refusal)

    def _obstacle(self, call: Call) -> str | None:
        latent, prompt, network = call.inputs["latent"], call.inputs.get("prompt"), self.network
        if not (call.size or (latent.ndim == 4 and isinstance(prompt, Tensor) and prompt.ndim == 3)):
            return "The call does not have one latent and one prompt."
        allowed = (None, latent.dtype) if network.host.autocast else (None,)
        if latent.dtype != getattr(torch, network.dtype) or autocast_dtype(latent.device.type) not in allowed:
            return f"The call does not compute in {network.dtype}, which is how the weights are stored."
        if latent.device != network.device:
            return f"The call runs on {latent.device}, and the engines are for {network.device}."
        if torch.is_grad_enabled():
            return "Gradients are enabled, and engines have none. Use torch.no_grad()."
        return as_sentence(OUT_OF_MEMORY) if network.executor.out_of_memory else None

    def _obstacle_for(self, using: EngineInUse, call: Call, whole: Binding | str | None) -> str | None:
        if isinstance(whole, Binding) and using.engine.kinds.isdisjoint(whole.kinds.values()):
            return f"The settings of every block differ from those that {using.manifest.name} was built for."
        if not call.worth_a_graph and not (isinstance(whole, Binding) and whole.lease().fits()):
            return f"The network is not as it was loaded: {whole if isinstance(whole, str) else OFFLOADED}."
        return self._refusal(using)

    def _set_aside(self, using: EngineInUse, cause: str) -> str:
        reason = f"Engine {using.manifest.name} was set aside. {cause}"
        self.network.refusals[using.refusal_key] = reason
        log.warning("TRT Builder: %s", reason)
        return reason

    def _expect_finite(self, output: Any, set_aside: Callable[[str], str] | None) -> Any:
        self._finite.add(tensors_in(output), set_aside if self.in_image else None, self.report)
        if not self.in_image:
            self._finite.read(self.report)
        return output
