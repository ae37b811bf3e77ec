"""The image that every way samples, and the nodes that it goes through."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..compiler.request import TUNE
from ..core.errors import EngineError
from ..core.policy import STOP
from ..core.profiles import PIXELS_PER_LATENT
from ..cuda.timing import now
from ..hosts.comfyui import checkpoints, headless, running, sampling
from ..hosts.comfyui.obstacles import KEY
from ..service.jobs import JOBS, Job
from ..service.listing import as_text, listing
from .meters import peak_of, say, timed, vram_in_use
from .options import Options

Result = dict[str, Any]
T = TypeVar("T")

_HOLD = object()


def hold_the_tuner() -> None:
    """The host counts as busy, so that no tuner starts until it is asked for."""
    running.sampling.add(_HOLD)


class Workload:
    def __init__(self, options: Options, folder: Path, nodes: dict[str, Any]) -> None:
        self.options, self._nodes = options, nodes
        self.checkpoint = folder / "model.safetensors"
        self.engine_file = folder / "engine"
        self.config = checkpoints.CONFIGS.get(options.arch, checkpoints.CONFIGS["small"])
        self.cfg = 7.0
        self.device = sampling.device()
        self.prompts = [checkpoints.seeded_conditioning(self.config["context_dim"], seed) for seed in (1, 2)]

    def with_options(self, options: Options) -> "Workload":
        other = copy.copy(self)
        other.options = options
        return other

    def with_prompts(self, prompts: list[Any]) -> "Workload":
        other = copy.copy(self)
        other.prompts = prompts
        return other

    @property
    def latent_shape(self) -> tuple[int, ...]:
        options = self.options
        return options.batch_size, 4, options.height // PIXELS_PER_LATENT, options.width // PIXELS_PER_LATENT

    def load(self) -> Any:
        return headless.load_checkpoint(self.checkpoint)

    def build(self, model: Any, **changes: Any) -> str:
        options = self.options
        inputs = {"width": options.width, "height": options.height, "backend": options.backend} | changes
        return self._nodes["BuildTRTEngine"]().build(model, batch_size=options.batch_size, wait=True, **inputs)[1]

    def tune(self, engine: str) -> None:
        stages = [""]

        def report(job: Job) -> None:
            stage = job.stage.partition(" ")[0]
            if stage != stages[-1]:
                stages.append(stage)
                say(f"tuner: {stage}")

        for job in JOBS.all():
            if self.options.tune and job.task == TUNE and job.name == engine:
                running.sampling.discard(_HOLD)
                job.wait(report)
                hold_the_tuner()
                # The store goes with the run, so this is all that is left to explain a slow engine.
                found = listing(running.store())
                found["engines"] = [row for row in found["engines"] if row["name"] == engine]
                say(f"tuner: done. {as_text(found, with_choices=True)}")

    def accelerate(self, model: Any, engine: str) -> Any:
        manifest = running.store().find(engine)
        assert manifest is not None
        return self._nodes["TensorRTUNetLoader"]().load(model, engine, STOP, precision=manifest.spec.precision)[0]

    def accelerate_vae(self, vae: Any) -> Any:
        return self._nodes["TensorRTVAELoader"]().load(vae, wait=True)[0]

    def sample(self, model: Any, steps: int | None = None, on_step: Callable[[int], None] | None = None) -> Tensor:
        (positive, negative), empty = self.prompts, torch.zeros(self.latent_shape)
        latent = sampling.sample(model, positive, negative, empty, steps or self.options.steps, self.cfg, on_step)
        if accelerator := model.get_attachment(KEY):
            report = accelerator.report
            if any(each.pytorch or not each.engines for each in [report, *report.controlnets]):
                raise EngineError(f"The engine did not run every step. {report}")
        return latent

    def first_image(self, model: Any, before: int) -> Result:
        """`before` is the VRAM in use before the model was loaded: ComfyUI may put it on the card at once."""
        started, steps = self.now(), []
        with peak_of(lambda: vram_in_use(self.device), 0.002) as peak:
            self.sample(model, on_step=lambda step: steps.append(self.now()))
        vram = peak.gib_above(before) if self.device.type == "cuda" else None
        return {"first_step_s": round(steps[0] - started, 2), "peak_vram_gib": vram}

    @contextmanager
    def first_call(self, model: Any) -> Iterator[list[tuple[Any, float]]]:
        """Catches the next network call that reaches the engine, and its milliseconds."""
        accelerator, calls = model.get_attachment(KEY), []

        def run(call: Any) -> Any:
            del accelerator.run
            ms, output = self.timed(lambda: accelerator.run(call))
            calls.append((call, ms))
            return output

        accelerator.run = run
        yield calls

    def timed(self, work: Callable[[], T]) -> tuple[float, T]:
        return timed(work, self.device)

    def now(self) -> float:
        return now(self.device)
