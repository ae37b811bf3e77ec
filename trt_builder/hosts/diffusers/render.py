"""One image from a checkpoint on disk, with the time of each stage."""

import argparse
import inspect
import io
import secrets
from pathlib import Path
from typing import Any

import torch

from ...core.errors import TRTBuilderError, UnsupportedModel, summary
from ...core.profiles import PIXELS_PER_LATENT, UNET_STEPS, Profile
from ...cuda.timing import Stages
from ...service.jobs import JOBS
from ...store import Store
from ...store.files import write_atomically
from ..targets import default_device
from . import adapter
from .checkpoints import Checkpoint

_FOR_UNETS = {"num_inference_steps": UNET_STEPS, "guidance_scale": 7.0}


def render(options: argparse.Namespace, size: tuple[int, int] | None, store: Store) -> dict[str, Any]:
    init_image = options.init_image and _read_image(options.init_image, size)
    device, seed = default_device(), secrets.randbits(32) if options.seed is None else options.seed
    stages = Stages(device)
    with stages.stage("load"):
        pipelines = _load(options, device)
    base, refiner = pipelines[0], pipelines[-1] if options.refiner else None
    size = init_image.size if init_image else size
    if hasattr(base, "unet") and not size:
        usual = adapter.usual_profile(base.unet)
        size = usual.width.opt, usual.height.opt
    settings = _settings_for(base, options)
    try:
        with stages.stage("build"):
            for pipeline in pipelines:
                how = size and Profile.of(*size), options.backend, True, store, options.precision
                adapter.accelerate(pipeline, *how, tune=options.tune)
                stages.watch(pipeline, "encode_prompt", "encode prompt")
        stages.watch(base.vae, "encode", "encode image")
        stages.watch(base.vae, "decode", "decode")
        common = settings | {"output_type": "np", "generator": torch.Generator().manual_seed(seed)}
        start = dict(zip(("width", "height"), size or (), strict=False))
        if init_image:
            start = {"image": init_image, "strength": options.strength} | ({} if hasattr(base, "unet") else start)
        handover = {"output_type": "latent", "denoising_end": options.refiner_start} if refiner else {}
        with stages.stage("denoise"):
            images = base(**common | start | handover)[0]
        reports = [str(adapter.report(base))]
        if refiner:
            with stages.stage("refine"):
                images = refiner(**common, image=images, denoising_start=options.refiner_start).images
            reports.append(f"Refiner: {adapter.report(refiner)}")
    finally:
        JOBS.cancel_all(store)
    with stages.stage("save"):
        height, width = _save(images, settings, seed, options.output)
    seconds = {name: round(value, 3) for name, value in stages.seconds.items()}
    facts = {"output": str(options.output), "width": width, "height": height, "seed": seed}
    return facts | {"seconds": seconds, "report": "\n".join(reports)}


def _load(options: argparse.Namespace, device: torch.device) -> list[Any]:
    import diffusers

    checkpoint = Checkpoint(options.checkpoint, options.config, transformers=True)
    narrow = "bfloat16" if checkpoint.has_a_transformer else "float16"
    dtype = getattr(torch, options.dtype or (narrow if device.type == "cuda" else "float32"))
    if checkpoint.has_a_transformer and options.refiner:
        raise UnsupportedModel("Only SDXL has a refiner. Leave out --refiner.")
    base = checkpoint.pipeline(dtype)
    if checkpoint.has_a_transformer:
        try:
            return [(diffusers.AutoPipelineForImage2Image.from_pipe(base) if options.init_image else base).to(device)]
        except ValueError as error:
            raise UnsupportedModel(f"{type(base).__name__} starts from no image. Leave out --init-image.") from error
    is_xl, config = hasattr(base, "text_encoder_2"), base.unet.config
    if config.in_channels != config.out_channels:
        raise UnsupportedModel("This is an inpainting or editing model. Use it from Python, with accelerate().")
    if options.refiner and not is_xl:
        raise UnsupportedModel("Only SDXL has a refiner. Leave out --refiner.")
    if base.text_encoder is None and not options.init_image:
        raise UnsupportedModel("This is a refiner. Pass it as --refiner, or give it an --init-image.")
    task = diffusers.AutoPipelineForImage2Image if options.init_image else diffusers.AutoPipelineForText2Image
    pipelines = [task.from_pipe(base)]
    if options.refiner:
        shared = {"vae": base.vae, "text_encoder_2": base.text_encoder_2}
        refiner = Checkpoint(options.refiner, options.refiner_config).pipeline(dtype, **shared)
        pipelines.append(diffusers.AutoPipelineForImage2Image.from_pipe(refiner))
    return [pipeline.to(device) for pipeline in pipelines]


def _settings_for(pipeline: Any, options: argparse.Namespace) -> dict[str, Any]:
    """Return a pipeline's arguments. A transformer's defaults are its pipeline's own, and a video has one frame."""
    taken = inspect.signature(pipeline.__call__).parameters
    if options.negative_prompt and "negative_prompt" not in taken:
        raise UnsupportedModel(f"{type(pipeline).__name__} takes no negative prompt. Leave out --negative-prompt.")
    wanted = {"prompt": options.prompt, "negative_prompt": options.negative_prompt, "num_frames": 1}
    wanted |= {"num_inference_steps": options.steps, "guidance_scale": options.guidance}
    usual = _FOR_UNETS if hasattr(pipeline, "unet") else {name: each.default for name, each in taken.items()}
    return {name: usual.get(name) if value is None else value for name, value in wanted.items() if name in taken}


def _read_image(path: Path, size: tuple[int, int] | None) -> Any:
    """Read an image upright, in RGB on white, and with sides that are multiples of 8."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, Image.DecompressionBombError) as error:
        raise TRTBuilderError(f"The init image cannot be read ({summary(error)}). Name a PNG or a JPEG.") from error
    if image.mode.startswith("I"):  # Converting would clip 16 bits, not scale them.
        image = image.convert("I").point(lambda level: level / 257).convert("L")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    width, height = size or (side - side % PIXELS_PER_LATENT for side in image.size)
    Profile.of(width, height)
    return ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)


def _save(images: Any, settings: dict[str, Any], seed: int, output: Path) -> tuple[int, int]:
    """Save the first image as a PNG, and return its height and width."""
    from diffusers.utils import numpy_to_pil
    from PIL.PngImagePlugin import PngInfo

    if not torch.from_numpy(images).isfinite().all():
        raise TRTBuilderError("The image has values that are not finite. Try --dtype bfloat16, or float32.")
    text, file, negative = PngInfo(), io.BytesIO(), settings.get("negative_prompt")
    numbers = f"Steps: {settings['num_inference_steps']}, CFG scale: {settings.get('guidance_scale') or 1:g}"
    lines = [settings["prompt"], negative and f"Negative prompt: {negative}", f"{numbers}, Seed: {seed}"]
    text.add_text("parameters", "\n".join(filter(None, lines)).encode(errors="replace").decode())
    numpy_to_pil(images.reshape(-1, *images.shape[-3:]))[0].save(file, "PNG", pnginfo=text)
    write_atomically(output, file.getvalue())
    return images.shape[-3:-1]
