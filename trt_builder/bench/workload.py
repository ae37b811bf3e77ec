"""The image that every way samples, and the nodes that it goes through."""

import copy
import functools
import json
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..core.errors import EngineError
from ..core.profiles import PIXELS_PER_LATENT
from ..core.reasons import Code
from ..cuda.timing import now
from ..hosts.comfyui import headless, running
from ..hosts.comfyui.adapters.obstacles import KEY
from ..hosts.comfyui.panel.benchmark import streams_of
from ..hosts.comfyui.panel.node_texts import text_of
from ..hosts.comfyui.weights.quantizing import int8_state_dict
from ..service.jobs import JOBS
from .fixtures import comfyui_sampling, comfyui_unets, comfyui_workflows, quantised_files
from .fixtures.comfyui_transformers import MODELS, cut_to, seeded_model
from .meters import Stopwatch, peak_of, timed, vram_in_use
from .options import FP8_FILE, GGUF_FILE, INT8_FILE, Options
from .transformers import KEPT, REQUESTS, conditioning_for
from .tuning import start_tuning, tune

Result = dict[str, Any]
T = TypeVar("T")


class Workload:
    def __init__(self, options: Options, folder: Path, nodes: dict[str, Any]) -> None:
        self.options, self._nodes, self.is_unet = options, nodes, options.arch not in MODELS
        self.checkpoint = folder / ("model.gguf" if options.file == GGUF_FILE else "model.safetensors")
        self._engines = folder / "engines.json"
        self.config, self._request = comfyui_unets.CONFIGS.get(options.arch, {}), REQUESTS.get(options.arch)
        self.cfg, self.device = options.cfg or (self._request.cfg if self._request else 7.0), comfyui_sampling.device()
        self._start = self._request.start if self._request and options.start_image else None
        self.prompts, self.vae = self.seeded_prompts(), self._request.vae if self._request else "sd"
        self._first: Any = None
        self.first_image_ended = 0.0

    def seeded_prompts(self, more_tokens: int = 0) -> list[Any]:
        tokens, width = self._request.prompt if self._request else (77, self.config["context_dim"])
        tokens, pooled = (self.options.tokens or tokens) + more_tokens, 1280 if self.is_unet else 2048
        prompts = [comfyui_unets.seeded_conditioning(width, seed, tokens, pooled) for seed in (1, 2)]
        start = conditioning_for(self._start, self.latent_shapes[0])
        return [[[embedding, extras | start] for embedding, extras in prompt] for prompt in prompts]

    def with_options(self, options: Options) -> "Workload":
        other = copy.copy(self)
        other.options = options
        return other

    def with_prompts(self, prompts: list[Any]) -> "Workload":
        other = copy.copy(self)
        other.prompts = prompts
        return other

    @property
    def latent_shapes(self) -> list[tuple[int, ...]]:
        options = self.options
        if self._request:
            return self._request.latent_shapes(options.batch_size, options.width, options.height, options.frames)
        return [(options.batch_size, 4, options.height // PIXELS_PER_LATENT, options.width // PIXELS_PER_LATENT)]

    def write(self) -> None:
        if self.is_unet:
            return comfyui_unets.write_checkpoint(self.checkpoint, self.config, self.device)
        name, config = MODELS[self.options.arch]
        config = cut_to(config, self.options.blocks) if self.options.blocks else config
        network, file = seeded_model(name, config, torch.bfloat16).model.diffusion_model, self.options.file
        weights = int8_state_dict(network) if file == INT8_FILE else network.state_dict()
        if file == GGUF_FILE:
            return quantised_files.write_gguf(self.checkpoint, weights, lambda name: GGUF_FILE.upper())
        return save_file(
            quantised_files.in_scaled_fp8(weights, self.device) if file == FP8_FILE else weights, self.checkpoint
        )

    def load(self, narrow: bool = False) -> Any:
        if self.is_unet:
            return headless.load_checkpoint(self.checkpoint)
        load = quantised_files.load_gguf if self.options.file == GGUF_FILE else headless.load_diffusion_model
        model = load(self.checkpoint, **({"dtype": torch.float8_e4m3fn} if narrow else {}))
        model = comfyui_workflows.with_lora(model, self.options.lora) if self.options.lora else model
        self._first = self._first or model
        return model

    def load_for_another_way(self) -> Any:
        """Load another UNet, so that taking turns costs nothing. All ways share one transformer, for room."""
        return self._first or self.load()

    def build(self, model: Any, **changes: Any) -> str:
        options = self.options
        inputs = {
            "width": options.width,
            "height": options.height,
            "frames": options.frames,
            "backend": options.backend,
        }
        inputs |= {"batch_size": options.batch_size, "wait": self.is_unet, "node_id": "bench", **changes}
        build = functools.partial(self._nodes["BuildTRTEngine"]().build, model, **inputs)
        engine = build()[1]
        if not self.is_unet:
            self._learn(model, **{key: inputs[key] for key in inputs.keys() & {"precision"}})
            engine = build()[1]
        if running.store().find(engine) is None:
            raise EngineError(text_of("bench"))
        return engine

    def _learn(self, model: Any, **inputs: Any) -> None:
        """Sample a transformer's first image in PyTorch, which shows the build how its blocks are called."""
        self.sample_anyhow(self.through_the_loader(model, **inputs))
        self.first_image_ended = self.now()
        for job in JOBS.pending(running.store()):
            job.wait()

    def engines(self) -> dict[str, str]:
        """Return the engines' names by way, for a later phase."""
        return json.loads(self._engines.read_bytes()) if self._engines.exists() else {}

    def remember(self, way: str, engine: str) -> None:
        self._engines.write_text(json.dumps(self.engines() | {way: engine}), encoding="utf-8")

    def tune(self, engine: str, wait: bool = True) -> None:
        if self.options.tune:
            (tune if wait else start_tuning)(engine)

    def through_the_loader(self, model: Any, **inputs: Any) -> Any:
        return self._nodes["TensorRTUNetLoader"]().load(model, **inputs)[0]

    def accelerate(self, model: Any, engine: str) -> Any:
        precision = running.store().open(engine).spec.precision
        fast = self.through_the_loader(model, engine=engine, node_id="bench", precision=precision)
        if fast is model:
            raise EngineError(text_of("bench"))
        return fast

    def accelerate_vae(self, vae: Any) -> Any:
        return self._nodes["TensorRTVAELoader"]().load(vae, wait=True)[0]

    def sample(self, model: Any, steps: int | None = None, on_step: Callable[[int], None] | None = None) -> Tensor:
        return streams_of(self._checked(model, self.sample_anyhow(model, steps, on_step)))

    def video_or_image(self, model: Any, steps: int | None = None) -> Tensor:
        latent = self._checked(model, self.sample_anyhow(model, steps))
        return latent.unbind()[0] if latent.is_nested else latent

    def _checked(self, model: Any, latent: Any) -> Any:
        if accelerator := model.get_attachment(KEY):
            report = accelerator.report
            if not self.options.triton and {reason.code for reason in report.fallbacks} == {Code.ENGINE_SLOWER}:
                return latent  # The tuner has found PyTorch to be faster, which `engine_calls` then shows.
            if any(each.pytorch or not each.engines for each in [report, *report.controlnets]):
                raise EngineError(f"The engine did not run every step. {report}")
        return latent

    def sample_anyhow(self, model: Any, steps: int | None = None, on_step: Callable[[int], None] | None = None) -> Any:
        """Sample, also if no engine runs."""
        (positive, negative), empty = self.prompts, comfyui_sampling.empty_latent(self.latent_shapes)
        callback = on_step and (lambda step, *rest: on_step(step))
        mask = comfyui_sampling.mask_of_later_frames(self.latent_shapes) if self._start == KEPT else None
        return comfyui_sampling.sample(
            model, positive, negative, empty, steps or self.options.steps, self.cfg, callback, mask
        )

    def step_ms(self, model: Any) -> float:
        """Return the mean time of a step, from the end of an image's first to the end of its last."""
        times = []
        for _ in range(self.options.rounds):
            watch = Stopwatch(self.device)
            self.sample(model, on_step=watch.lap)
            times.append(watch.mean_ms())
        return statistics.median(times)

    def first_image(self, model: Any, before: int) -> Result:
        """Time a first image. `before` is the VRAM in use before the model was loaded."""
        started, steps = self.now(), []
        with peak_of(lambda: vram_in_use(self.device), 0.002) as peak:
            self.sample(model, on_step=lambda step: steps.append(self.now()))
            whole = round(self.now() - started, 2)
        vram = peak.gib_above(before) if self.device.type == "cuda" else None
        return {"first_step_s": round(steps[0] - started, 2), "first_image_s": whole, "peak_vram_gib": vram}

    @contextmanager
    def first_call(self, model: Any, merged: bool = False) -> Iterator[list[tuple[Any, float]]]:
        """Catch the engine's next call, and its milliseconds. With `merged`, the host merges its LoRAs first."""
        accelerator, calls = model.get_attachment(KEY), []

        def run(call: Any) -> Any:
            del accelerator.run
            if merged:
                comfyui_workflows.merge_now(accelerator.network.module, call.inputs["latent"])
            ms, output = self.timed(lambda: accelerator.run(call))
            calls.append((call, ms))
            return output

        accelerator.run = run
        yield calls

    def timed(self, work: Callable[[], T]) -> tuple[float, T]:
        return timed(work, self.device)

    def now(self) -> float:
        return now(self.device)
