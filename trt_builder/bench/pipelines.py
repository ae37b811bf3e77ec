"""A whole SDXL image in diffusers, from the prompt to the pixels: stock, under `torch.compile`, and ours."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.errors import EngineError, TRTBuilderError
from ..core.profiles import Profile
from ..cuda.timing import Stages
from ..hosts.diffusers import adapter
from ..hosts.targets import default_device
from ..service.jobs import JOBS
from ..store import Store
from . import transformer_pipelines
from .fixtures import diffusers_pipelines as seeded
from .meters import measuring, say, take_turns
from .options import COMPILE_GRAPH, OURS, STOCK, Options
from .tuning import finish_engines

COMPILED = "compile_reduce_overhead"
REFINER_START = 0.8


def run(options: Options) -> dict[str, Any]:
    if options.arch in transformer_pipelines.MODELS:
        return transformer_pipelines.run(options, default_device())
    if options.arch != "sdxl" or (device := default_device()).type != "cuda":
        raise TRTBuilderError("diffusers is timed with --arch flux or wan, and on a GPU also sdxl.")
    encoders = [
        seeded.text_encoder(*kind, device, torch.float16) for kind in ((seeded.CLIP_L, False), (seeded.CLIP_G, True))
    ]
    wanted = STOCK, *[COMPILED] * (COMPILE_GRAPH in options.ways), OURS
    ways = {way: _base_and_refiner(encoders, device) for way in wanted}
    with tempfile.TemporaryDirectory(prefix="trt-builder-bench-", ignore_cleanup_errors=True) as folder:
        store, profile = Store(Path(folder)), Profile.of(options.width, options.height, options.batch_size)
        for pipeline in ways[OURS]:
            adapter.accelerate(pipeline, profile, options.backend, wait=False, store=store)
        if COMPILED in ways:
            say("compiling the baseline, while our engines build")
            _compile(*ways[COMPILED])
            for _ in range(3):
                _image(options, *ways[COMPILED])
        finish_engines(store, options.tune)
        rows = {name: _compare(options, ways, count, device) for name, count in (("base", 1), ("with_refiner", 2))}
        rows["base"] |= _with_a_lora(options, ways[OURS][0], device) if options.workflows else {}
        _add_stages(options, ways, rows, device)
        environment = store.engines()[0].spec.environment
        JOBS.cancel_all(store)
    facts = {"device": environment.device, "library": environment.library, "torch": str(torch.__version__)}
    return {"options": options, **facts, **rows["base"], "with_refiner": rows["with_refiner"]}


def _base_and_refiner(encoders: list[Any], device: torch.device) -> list[Any]:
    """Return both pipelines. Their VAE stays in float16, since one that is widened cannot be compiled."""
    vae = seeded.vae(seeded.VAE | {"force_upcast": False, "scaling_factor": 1.0}, device, torch.float16)
    base, refiner = (
        seeded.model("UNet2DConditionModel", seeded.UNETS[name], device, torch.float16) for name in ("sdxl", "refiner")
    )
    return [seeded.pipeline(base, vae, *encoders), seeded.pipeline(refiner, vae, None, encoders[1])]


def _compile(base: Any, refiner: Any) -> None:
    """Compile as diffusers' guide does: channels last, and the UNet and the decoder each in one graph."""
    for pipeline in (base, refiner):
        pipeline.unet.to(memory_format=torch.channels_last)
        pipeline.unet = torch.compile(pipeline.unet, mode="reduce-overhead", fullgraph=True, dynamic=False)
    base.vae.to(memory_format=torch.channels_last)
    base.vae.decode = torch.compile(base.vae.decode, mode="reduce-overhead", fullgraph=True, dynamic=False)


def _image(options: Options, base: Any, refiner: Any = None) -> Tensor:
    common = {"prompt": ["a lighthouse at dusk"] * options.batch_size, "num_inference_steps": options.steps}
    common |= {"generator": torch.Generator().manual_seed(1), "guidance_scale": 7.0, "output_type": "np"}
    size = {"width": options.width, "height": options.height}
    if refiner is None:
        return torch.from_numpy(base(**common, **size).images)
    latents = base(**common | {"output_type": "latent"}, **size, denoising_end=REFINER_START).images
    return torch.from_numpy(refiner(**common, image=latents, denoising_start=REFINER_START).images)


def _with_a_lora(options: Options, pipeline: Any, device: torch.device) -> dict[str, float]:
    def median_ms() -> float:
        runs = {OURS: functools.partial(_image, options, pipeline)}
        return take_turns(runs, options.rounds, device, lambda way: runs[way]())[OURS]["image_ms"]

    with measuring("the workflows"):
        plain = median_ms()
        seeded.add_lora(pipeline.unet)
        with_lora, report = median_ms(), adapter.report(pipeline)
    pipeline.unload_lora_weights()
    _image(options, pipeline)
    if report.pytorch or report.notes:
        raise EngineError(f"The engine did not run every block. {report}")
    return {"unfused_lora_ms": with_lora, "unfused_lora_over_plain": round(with_lora / plain, 3)}


def _add_stages(options: Options, ways: dict[str, list[Any]], rows: dict[str, Any], device: torch.device) -> None:
    """Time the stages of one more image of each way. This comes last, since it waits for the card."""
    for way, (base, refiner) in ways.items():
        stages = Stages(device)
        stages.watch(base.vae, "decode", "decode")
        for pipeline in (base, refiner):
            stages.watch(pipeline, "encode_prompt", "encode prompt")
            stages.watch(pipeline.image_processor, "postprocess", "to pixels")
        for name, pipelines in (("base", [base]), ("with_refiner", [base, refiner])):
            stages.seconds.clear()
            with stages.stage("denoise"):
                _image(options, *pipelines)
            rows[name]["ways"][way]["stages_ms"] = {stage: round(1000 * s, 1) for stage, s in stages.seconds.items()}


def _compare(options: Options, ways: dict[str, list[Any]], count: int, device: torch.device) -> dict[str, Any]:
    runs = {way: functools.partial(_image, options, *pipelines[:count]) for way, pipelines in ways.items()}
    take_turns(runs, 2, device)
    with measuring("all ways in turn"):
        rows = take_turns(runs, options.rounds, device)
    reports = [adapter.report(pipeline) for pipeline in ways[OURS][:count]]
    if any(each.pytorch or not each.engines for each in [*reports, *reports[-1].vae]) or not reports[-1].vae:
        raise EngineError(f"The engines did not run every step. {' '.join(map(str, reports))}")
    if not all(each.text_encoder_replays for each in reports):
        raise EngineError("The text encoders did not run as CUDA graphs.")
    speedups = {f"speedup_vs_{x}": round(rows[x]["image_ms"] / rows[OURS]["image_ms"], 3) for x in ways if x != OURS}
    say(f"{'with the refiner' if count > 1 else 'base alone'}: {rows}")
    return {"ways": rows, **speedups, "repeats_exactly": torch.equal(runs[OURS](), runs[OURS]())}
