"""`accelerate`, `restore` and `report`."""

import functools
from dataclasses import replace
from typing import Any

from ...core.errors import BadProfile, TRTBuilderError
from ...core.precisions import DEFAULT_PRECISION
from ...core.profiles import PIXELS_PER_LATENT, Profile
from ...models.vae.families import DIFFUSERS_VAE
from ...runtime.report import Report
from ...runtime.selection import Preferences
from ...service.jobs import JOBS
from ...service.orders import Target
from ...store import Store
from ...weights.formats import INT8
from . import pipelines
from .classes import UNETS, VAES, base_of
from .denoisers import Int8UNet, UNet
from .describe import (
    decodes_in_float32,
    denoisers_in,
    describe_denoiser,
    describe_vae,
    host_of,
    is_quantised,
    is_transformer,
)
from .host import HOST, turn_on
from .interceptor import compute_device, require_own_forward
from .text_encoders import TextEncoder
from .traced import Int8Transformer, Transformer
from .tuning import TunedTarget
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
    pipeline, denoisers = pipeline_or_unet, denoisers_in(pipeline_or_unet)
    if profile is not None and not isinstance(profile, Profile):
        raise BadProfile(f"profile is {profile!r}. Make one with trt_builder.Profile.of(width, height).")
    first, traced, own_vae = denoisers[0], is_transformer(denoisers[0]), getattr(pipeline, "vae", None)
    controlnets = [each for each in pipelines.controlnets_of(pipeline) if not traced and base_of(each, UNETS)]
    halves = describe_vae(own_vae) if vae and base_of(own_vae, VAES) else {}
    for network in (*denoisers, *controlnets, *(getattr(own_vae, name) for name in halves)):
        require_own_forward(network)
    make, store, targets = TunedTarget if tune and traced else Target, store or Store.default(), {}
    for network in denoisers:
        host = host_of(network)
        targets[network] = make(describe_denoiser(network, precision, host), host, compute_device(first), store)
    target = Target(targets[first].architecture, HOST, compute_device(first), store)
    target.store.tidy_soon()
    if traced:  # Its blocks are learnt from its first call. Mistakes show now.
        target.request(Profile.of(1024, 1024), backend, precision)
    profile = profile if traced else profile or usual_profile(first)
    jobs = [target.build(profile, backend, precision)] if profile and not traced else []
    # The encoder, and a video's VAE, get their engines when they are first needed.
    if halves and profile and halves["decoder"].family == DIFFUSERS_VAE.name:
        decoder = replace(halves["decoder"], dtype="float32") if decodes_in_float32(pipeline) else halves["decoder"]
        jobs.append(replace(target, architecture=decoder).build(target.any_image, backend))
    try:
        for job in jobs if wait or tune else ():
            job.wait()
    except BaseException:
        jobs[-1].cancel()
        raise
    for tuning in filter(None, (JOBS.tune_if_needed(job.wait(), job.request, job.host) for job in jobs if tune)):
        tuning.wait()
    with turn_on(target.device):
        preferences = Preferences(backend=backend, precision=precision, wait=wait or tune)
        for network in (*denoisers, *controlnets):
            rounds = precision == INT8.precision and not (traced and is_quantised(network))
            kind = (Int8Transformer if rounds else Transformer) if traced else Int8UNet if rounds else UNet
            selector = kind(network, targets.get(network, target), preferences).accelerator.selector
            if isinstance(selector.target, TunedTarget):
                selector.target.wait_for_tuning(selector.likely_engine())
        for name, architecture in halves.items():
            Half(pipeline.vae, name, replace(target, architecture=architecture), Preferences(backend=backend))
        for clip in pipelines.clips_of(pipeline):
            if not TextEncoder.of(clip):
                TextEncoder(clip)
        if pipeline is not first:
            pipelines.watch(pipeline)


def restore(pipeline_or_unet: Any) -> None:
    with turn_on(compute_device(denoisers_in(pipeline_or_unet)[0])):
        for attachment in (*pipelines.interceptors_of(pipeline_or_unet), *pipelines.text_encoders_of(pipeline_or_unet)):
            attachment.leave()
        pipelines.stop_watching(pipeline_or_unet)


def report(pipeline_or_unet: Any) -> Report:
    interceptors = pipelines.interceptors_in(denoisers_in(pipeline_or_unet))
    if not interceptors:
        raise TRTBuilderError("This model is not accelerated. Call trt_builder.accelerate() on it first.")

    def that_ran(networks: list[Any]) -> list[Report]:
        reports = (each.accelerator.report for each in pipelines.interceptors_in(networks))
        return [each for each in reports if each.engines or each.fallbacks]

    ours = functools.reduce(Report.joined, (each.accelerator.report for each in interceptors))
    ours.controlnets = that_ran(pipelines.controlnets_of(pipeline_or_unet))
    ours.vae = that_ran(pipelines.halves_of(pipeline_or_unet))
    ours.text_encoder_replays = sum(encoder.replays for encoder in pipelines.text_encoders_of(pipeline_or_unet))
    return ours


def usual_profile(unet: Any) -> Profile:
    size = unet.config.sample_size or 64
    height, width = (size, size) if isinstance(size, int) else size
    return Profile.of(width * PIXELS_PER_LATENT, height * PIXELS_PER_LATENT)
