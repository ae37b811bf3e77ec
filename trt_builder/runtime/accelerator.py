"""Runs the calls of one network on engines where that is right, and in PyTorch where it is not."""

import functools
import logging
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import EngineError, is_out_of_memory, summary
from ..cuda.graphs import LOCK, give_back_memory, keep_in_order, no_collection
from ..cuda.torch_api import autocast_dtype, tree_map_only
from ..models import FAMILIES
from ..store import Manifest
from ..weights.layout import Layout
from .binding import Binding
from .call import Call, tensors_in
from .choice import Chooser
from .engine import Engine
from .guards.finite import FiniteCheck, SetAside
from .guards.watch import Watch
from .loaded import LoadedEngines
from .report import Report
from .routes import Routes

OUT_OF_MEMORY = "The card ran out of memory, so the engine's was freed. Try a smaller size or batch."

log = logging.getLogger(__name__)


class Accelerator:
    def __init__(self, network: nn.Module, chooser: Chooser) -> None:
        self.network, self.chooser = network, chooser
        self.report = Report()
        """Of the current image, or the last one."""
        self.in_image = False
        self._family = FAMILIES[chooser.architecture.family]
        self._layout = Layout()
        self._engines = LoadedEngines(chooser.store, chooser.device)
        self._routes: Routes | None = None
        self._lasting_checks: dict[Hashable, None] = {}
        self._finite = FiniteCheck()
        self._out_of_memory = False
        self._alone: object = None

    def __deepcopy__(self, memo: Any) -> "Accelerator":
        """It belongs to its network, not to whatever holds it."""
        return self

    @property
    def holds_memory(self) -> bool:
        return self._routes is not None and self._routes.holds_memory

    def next_image(self) -> None:
        self.report, self._out_of_memory = Report(), False
        self.chooser.next_image()

    @contextmanager
    def image(self) -> Iterator[None]:
        """For hosts that know where an image ends. Each result is then checked one call late, without a stall."""
        if self.in_image:
            yield
            return
        self.next_image()
        self.in_image = True
        try:
            yield
            self._finite.read(self.report)
        finally:
            self.in_image, self._finite = False, FiniteCheck()

    def run(self, call: Call) -> Any:
        with LOCK:
            keep_in_order(call.device)
            chosen = self._obstacle(call) or self.chooser.choose(call.shape)
            if isinstance(chosen, str):
                return self._in_pytorch(call, chosen)
            return self._run_on(chosen, call)

    def ran_in_pytorch(self, output: Any, reason: str) -> Any:
        """Record a call that did not use an engine, and pass its result on."""
        self.report.pytorch[reason] += 1
        self._expect_finite(output, None)
        return output

    def release(self, plans_too: bool = True) -> None:
        """Free the CUDA graphs, and leave the network as it was found. The next call sets all up again."""
        with LOCK:
            in_use, self._routes = self._routes is not None, None
            self._layout.restore()
            if plans_too:
                self._engines.clear()
            if in_use:
                give_back_memory(self.chooser.device)

    def _run_on(self, manifest: Manifest, call: Call) -> Any:
        routes = self._bind(call)
        if isinstance(routes, str):
            return self._in_pytorch(call, routes)
        engine = self._engines.get(manifest)
        if obstacle := routes.obstacle(manifest, engine, call):
            return self._in_pytorch(call, obstacle)
        set_aside = functools.partial(set_aside_in, routes.refused, manifest, call)
        if routes.binding.capturable and not call.patch:
            return self._run_whole(routes, manifest, engine, call, set_aside)
        output, had_room = routes.run_in_pieces(manifest, engine, call, self.report)
        if not had_room:
            self._make_room()
        self._expect_finite(output, set_aside if self.in_image else None)
        return output

    def _obstacle(self, call: Call) -> str | None:
        latent, prompt = call.inputs["latent"], call.inputs.get("prompt")
        dtype = self.chooser.architecture.dtype
        if not (call.size or (latent.ndim == 4 and isinstance(prompt, Tensor) and prompt.ndim == 3)):
            return "The call does not have one latent and one prompt."
        allowed = (None, latent.dtype) if self.chooser.host.autocast else (None,)
        if latent.dtype != getattr(torch, dtype) or autocast_dtype(latent.device.type) not in allowed:
            return f"The call does not compute in {dtype}, which is how the weights are stored."
        if latent.device != self.chooser.device:
            return f"The call runs on {latent.device}, and the engines are for {self.chooser.device}."
        if torch.is_grad_enabled():
            return "Gradients are enabled, and engines have none. Use torch.no_grad()."
        return OUT_OF_MEMORY if self._out_of_memory else None

    def _bind(self, call: Call) -> Routes | str:
        """The routes for the network as it is now, or why the call runs in PyTorch."""
        # The host itself changes a network in mid-image only by moving weights. Other code may do anything.
        patched = call.patch or (self._routes and not self._routes.binding.capturable)
        look = Watch.moved if call.alone is not None and call.alone == self._alone and not patched else Watch.changed
        self._alone = call.alone
        if self._routes is None or look(self._routes.binding.watch):
            self._routes, host = None, self.chooser.host
            try:
                with no_collection():  # A binding makes enough objects to set off several full collections.
                    binding = Binding(self.network, self._family, host, call.device, self._layout)
            except (EngineError, RuntimeError, OSError) as error:
                log.debug("Binding failed", exc_info=True)
                if not is_out_of_memory(error):
                    return f"The weights could not be bound to the engine. {summary(error)}"
                self._make_room()
                return OUT_OF_MEMORY
            self._routes = Routes(binding, self._family, host, self._lasting_checks)
        return self._routes

    def _run_whole(self, routes: Routes, manifest: Manifest, engine: Engine, call: Call, set_aside: SetAside) -> Any:
        try:
            with torch.inference_mode():
                result = routes.run(manifest, engine, call, self.report)
                if not self.in_image and not tensors_in(result)[0].isfinite().all():
                    self.report.engines -= {manifest.name: 1}
                    raise EngineError("It gave values that are not finite.")
        except (EngineError, RuntimeError, OSError) as error:
            log.debug("Engine %s failed", manifest.name, exc_info=True)
            cause = None if is_out_of_memory(error) else summary(error)
        else:
            self._expect_finite(result, set_aside)
            if isinstance(result, Tensor):
                return result.clone(memory_format=torch.contiguous_format)
            return tree_map_only(Tensor, torch.clone, result)
        if cause is None:
            self._make_room()
            return self._in_pytorch(call, OUT_OF_MEMORY)
        routes.free()
        # If the host's own forward raises too, the fault lies in the call, and the engine stays in use.
        output = call.as_given()
        return self.ran_in_pytorch(output, set_aside(cause))

    def _in_pytorch(self, call: Call, reason: str) -> Any:
        try:
            return self.ran_in_pytorch(call.as_given(), reason)
        except RuntimeError as error:
            # Graphs for other sizes may hold what this call needs. A patch cannot be run again.
            held = self._routes if self.holds_memory else None
            if not is_out_of_memory(error) or held is None or call.patch or held.binding.patch:
                raise
        self._make_room()
        return self.ran_in_pytorch(call.as_given(), reason)

    def _make_room(self) -> None:
        """The rest of the image runs in PyTorch. The next one tries again."""
        log.warning("TRT Builder: %s", OUT_OF_MEMORY)
        self._out_of_memory = True
        if self._routes:
            self._routes.free()
        give_back_memory(self.chooser.device)

    def _expect_finite(self, output: Any, set_aside: SetAside | None) -> None:
        self._finite.add(tensors_in(output)[0], set_aside, self.report)
        if not self.in_image:
            self._finite.read(self.report)


def set_aside_in(refused: dict[Any, str], manifest: Manifest, call: Call, cause: str) -> str:
    reason = refused[manifest.written, call.weights] = f"Engine {manifest.name} was set aside. {cause}"
    log.warning("TRT Builder: %s", reason)
    return reason
