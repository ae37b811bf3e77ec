"""`accelerate`, `restore` and `report`."""

from dataclasses import replace
from typing import Any

from ...core.errors import BadProfile, TRTBuilderError
from ...core.precisions import DEFAULT_PRECISION
from ...core.profiles import PIXELS_PER_LATENT, Profile
from ...models.unet.int8_layers import is_in_int8
from ...runtime.choice import Preferences
from ...runtime.report import Report
from ...service.jobs import JOBS
from ...service.orders import Target
from ...store import Store
from . import pipelines
from .denoisers import Denoiser, Int8Denoiser
from .describe import at_precision, decodes_in_float32, describe, describe_vae, find_unet, is_diffusers_own
from .interceptor import HOST, ForwardInterceptor, compute_device, require_own_forward, turn_on
from .text_encoders import TextEncoder
from .vae import Half


def accelerate(
    pipeline_or_unet: Any,
    profile: Profile | None,
    backend: str,
    wait: bool,
    store: Store | None = None,
    precision: str = DEFAULT_PRECISION,
    vae: bool = True,
    tune: bool = False,
) -> None:
    pipeline, unet = pipeline_or_unet, find_unet(pipeline_or_unet)
    if profile is not None and not isinstance(profile, Profile):
        raise BadProfile(f"profile is {profile!r}. Make one with trt_builder.Profile.of(width, height).")
    controlnets = [each for each in pipelines.controlnets_of(pipeline) if is_diffusers_own(each, "ControlNetModel")]
    halves = (
        describe_vae(pipeline.vae) if vae and is_diffusers_own(getattr(pipeline, "vae", None), "AutoencoderKL") else {}
    )
    for network in (unet, *controlnets, *(getattr(pipeline.vae, name) for name in halves)):
        require_own_forward(network)
    target = Target(at_precision(describe(unet), precision), HOST, compute_device(unet), store or Store.default())
    target.store.tidy_soon()
    profile = profile or usual_profile(unet)
    jobs = [target.build(profile, backend, precision)]
    if halves:  # The encoder, and other sizes, get their engines when they are first needed.
        decoder = replace(halves["decoder"], dtype="float32") if decodes_in_float32(pipeline) else halves["decoder"]
        jobs.append(replace(target, architecture=decoder).build(profile.usual_size, backend))
    try:
        for job in jobs if wait or tune else ():
            job.wait()
    except BaseException:
        jobs[-1].cancel()
        raise
    for tuning in filter(None, (JOBS.tune_if_needed(job.wait(), job.request, job.host) for job in jobs if tune)):
        tuning.wait()
    with turn_on(target.device):
        denoiser = Int8Denoiser if is_in_int8(target.architecture) else Denoiser
        for network in (unet, *controlnets):
            denoiser(network, target.architecture, target.store, Preferences(backend=backend, precision=precision))
        for name, architecture in halves.items():
            Half(pipeline.vae, name, architecture, target.store, Preferences(backend=backend))
        for clip in pipelines.clips_of(pipeline):
            if not TextEncoder.of(clip):
                TextEncoder(clip)
        if pipeline is not unet:
            pipelines.watch(pipeline)


def restore(pipeline_or_unet: Any) -> None:
    with turn_on(compute_device(find_unet(pipeline_or_unet))):
        for attachment in (*pipelines.interceptors_of(pipeline_or_unet), *pipelines.text_encoders_of(pipeline_or_unet)):
            attachment.leave()
        pipelines.stop_watching(pipeline_or_unet)


def report(pipeline_or_unet: Any) -> Report:
    interceptor = ForwardInterceptor.of(find_unet(pipeline_or_unet))
    if interceptor is None:
        raise TRTBuilderError("This UNet is not accelerated. Call trt_builder.accelerate() on it first.")

    def that_ran(networks: list[Any]) -> list[Report]:
        reports = (each.accelerator.report for each in pipelines.interceptors_in(networks))
        return [each for each in reports if each.engines or each.pytorch]

    ours = interceptor.accelerator.report
    ours.controlnets = that_ran(pipelines.controlnets_of(pipeline_or_unet))
    ours.vae = that_ran(pipelines.halves_of(pipeline_or_unet))
    ours.text_encoder_replays = sum(encoder.replays for encoder in pipelines.text_encoders_of(pipeline_or_unet))
    return ours


def usual_profile(unet: Any) -> Profile:
    size = unet.config.sample_size or 64
    height, width = (size, size) if isinstance(size, int) else size
    return Profile.of(width * PIXELS_PER_LATENT, height * PIXELS_PER_LATENT)
