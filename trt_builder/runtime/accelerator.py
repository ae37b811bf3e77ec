"""Runs the calls of one network on engines where that is right, and in PyTorch where it is not."""

import logging
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..errors import EngineError, NotFinite, summary
from ..families import FAMILIES
from ..store import Manifest
from .binding import Binding
from .call import Call
from .choice import Chooser
from .engine import Engine
from .graphs import Later, give_back_memory
from .layout import Layout
from .report import Report
from .routes import Routes

MAX_ENGINES = 4

_OVERFLOW_REMEDY = "If the image is black, the checkpoint overflows at this precision: load it in bfloat16 or float32."

log = logging.getLogger(__name__)


class Accelerator:
    def __init__(self, network: nn.Module, chooser: Chooser) -> None:
        self.network, self.chooser = network, chooser
        self.report = Report()
        """Of the current image, or the last one."""
        self.in_image = False
        self._family = FAMILIES[chooser.architecture.family]
        self._lock = threading.RLock()
        self._layout = Layout()
        self._engines: dict[tuple[str, float], Engine] = {}
        self._routes: Routes | None = None
        self._unread: tuple[Later, tuple[Manifest, Call] | None] | None = None

    def next_image(self) -> None:
        self.report = Report()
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
            self._read_last_result()
        finally:
            self.in_image, self._unread = False, None

    def run(self, call: Call) -> Tensor:
        with self._lock:
            chosen = self._obstacle(call) or self.chooser.choose(call.shape)
            if isinstance(chosen, str):
                return self.ran_in_pytorch(call.in_pytorch(), chosen)
            try:
                with torch.inference_mode():
                    result = self._run_on(chosen, call)
            except (EngineError, RuntimeError, OSError) as error:
                log.debug("Engine %s failed", chosen.name, exc_info=True)
                failure = f"Engine {chosen.name} was set aside. {summary(error)}"
            else:
                if isinstance(result, str):
                    return self.ran_in_pytorch(call.in_pytorch(), result)
                self._expect_finite(result, (chosen, call))
                return result.clone(memory_format=torch.contiguous_format)
            if self._routes:
                self._routes.free()
            # If the host's own forward raises too, the fault lies in the call, and the engine stays in use.
            output = call.in_pytorch()
            self._refuse(chosen, call, failure)
            return self.ran_in_pytorch(output, failure)

    def ran_in_pytorch(self, output: Tensor, reason: str) -> Tensor:
        """Record a call that did not use an engine, and pass its result on."""
        self.report.pytorch[reason] += 1
        self._expect_finite(output, None)
        return output

    def release(self, plans_too: bool = True) -> None:
        """Free the CUDA graphs, and leave the network as it was found. The next call sets all up again."""
        with self._lock:
            in_use, self._routes = self._routes is not None, None
            self._layout.restore()
            if plans_too:
                self._engines.clear()
            if in_use:
                give_back_memory(self.chooser.device)

    def _obstacle(self, call: Call) -> str | None:
        latent, prompt = call.inputs["latent"], call.inputs["prompt"]
        dtype = self.chooser.architecture.dtype
        if not isinstance(prompt, Tensor) or prompt.ndim != 3 or latent.ndim != 4:
            return "The call does not have one latent and one prompt."
        if latent.dtype != getattr(torch, dtype) or torch.is_autocast_enabled(latent.device.type):
            return f"The call does not compute in {dtype}, which is how the weights are stored."
        if latent.device != self.chooser.device:
            return f"The call runs on {latent.device}, and the engines are for {self.chooser.device}."
        if torch.is_grad_enabled():
            return "Gradients are enabled, and engines have none. Use torch.no_grad()."
        return None

    def _run_on(self, manifest: Manifest, call: Call) -> Tensor | str:
        if self._routes is None or self._routes.binding.watch.changed():
            self._routes = None
            host = self.chooser.host
            self._routes = Routes(
                Binding(self.network, self._family, host, call.device, self._layout), self._family, host
            )
        engine = self._engine(manifest)
        if obstacle := self._routes.obstacle(manifest, engine, call):
            return obstacle
        output = self._routes.run(manifest, engine, call, self.report)
        if not self.in_image and not output.isfinite().all():
            self.report.engines -= {manifest.name: 1}
            raise EngineError("It gave values that are not finite.")
        return output

    def _engine(self, manifest: Manifest) -> Engine:
        key = manifest.name, manifest.written
        engine = self._engines.pop(key, None) or Engine.open(manifest, self.chooser.store, self.chooser.device)
        self._engines[key] = engine
        if len(self._engines) > MAX_ENGINES:
            del self._engines[next(iter(self._engines))]
        return engine

    def _refuse(self, manifest: Manifest, call: Call, reason: str) -> None:
        log.warning("TRT Builder: %s", reason)
        if self._routes:
            self._routes.refused[manifest.written, call.weights] = reason

    def _expect_finite(self, output: Tensor, source: tuple[Manifest, Call] | None) -> None:
        total = Later(output.detach().sum(dtype=torch.float32))
        self._read_last_result()
        self._unread = total, source
        if not self.in_image:
            self._read_last_result()

    def _read_last_result(self) -> None:
        unread, self._unread = self._unread, None
        if unread is None or math.isfinite(unread[0].value()):
            return
        if unread[1] is not None:
            manifest, call = unread[1]
            reason = f"Engine {manifest.name} was set aside. It gave values that are not finite."
            self._refuse(manifest, call, reason)
            raise NotFinite(f"{reason} Queue the prompt again, and it runs in PyTorch. {_OVERFLOW_REMEDY}")
        message = f"PyTorch gave values that are not finite. {_OVERFLOW_REMEDY}"
        if message not in self.report.notes:
            log.warning("TRT Builder: %s", message)
        self.report.note(message)
