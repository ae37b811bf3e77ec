"""The image that every way samples, and the nodes that it goes through."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import EngineError
from ..hosts.comfyui import checkpoints, headless, sampling
from ..hosts.comfyui.obstacles import KEY
from ..profiles import PIXELS_PER_LATENT
from ..runtime.policy import STOP
from .options import Options


def say(text: str) -> None:
    print(f"bench: {text}", file=sys.stderr, flush=True)


@contextmanager
def measuring(what: str) -> Iterator[None]:
    """Tells the user when other work on the machine would spoil a figure."""
    say(f"measuring {what}")
    time.sleep(0.5)  # Memory that was just freed takes a moment to show as free.
    yield
    say(f"measured {what}")


class Workload:
    def __init__(self, options: Options, folder: Path, nodes: dict[str, Any]) -> None:
        self.options, self._nodes = options, nodes
        self.checkpoint = folder / "model.safetensors"
        self.config = checkpoints.CONFIGS[options.arch]
        self.device = sampling.device()
        self._prompts = [checkpoints.seeded_conditioning(self.config["context_dim"], seed) for seed in (1, 2)]

    def load(self) -> Any:
        return headless.load_checkpoint(self.checkpoint)

    def build(self, model: Any, **changes: Any) -> str:
        options = self.options
        inputs = {"width": options.width, "height": options.height, "backend": options.backend} | changes
        return self._nodes["BuildTRTEngine"]().build(model, batch_size=options.batch_size, wait=True, **inputs)[1]

    def accelerate(self, model: Any, engine: str) -> Any:
        return self._nodes["TensorRTUNetLoader"]().load(model, engine, STOP)[0]

    def sample(self, model: Any, steps: int | None = None, on_step: Callable[[int], None] | None = None) -> Tensor:
        options = self.options
        size = options.height // PIXELS_PER_LATENT, options.width // PIXELS_PER_LATENT
        empty = torch.zeros(options.batch_size, 4, *size)
        positive, negative = self._prompts
        latent = sampling.sample(model, positive, negative, empty, steps or options.steps, on_step=on_step)
        accelerator = model.get_attachment(KEY)
        if accelerator and (accelerator.report.pytorch or not accelerator.report.engines):
            raise EngineError(f"The engine did not run every step. {accelerator.report}")
        return latent

    def now(self) -> float:
        """The time, once the card has finished what is queued."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()
