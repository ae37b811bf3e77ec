"""`trt-builder build`."""

import argparse
import time
from typing import Any

from ..core.errors import TRTBuilderError
from ..core.file_kinds import require_weights
from ..core.paths import existing
from ..core.profiles import Profile
from ..core.sizes import parse_profile
from ..service.jobs import JOBS, Job
from . import arguments

PURPOSE = "build engines for a checkpoint, for diffusers or for ComfyUI"

_USUAL_SIDES = {"SD 2": 768, "SDXL": 1024, "SDXL refiner": 1024, "Flux": 1024, "SD 3": 1024, "AuraFlow": 1024}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_checkpoint(parser)
    sizes = "such as 1024x1024 or 512-1024; repeat it for more engines (default: the model's own)"
    parser.add_argument("--size", action="append", help=sizes)
    parser.add_argument("--batch-size", action="append", help="such as 1 or 1-4; repeat it for more (default: 1)")
    parser.add_argument("--tune", action=argparse.BooleanOptionalAction, default=True, help="run the tuner too")
    arguments.add_comfyui(parser)
    arguments.add_engine(parser)


def run(options: argparse.Namespace) -> tuple[Any, str]:
    def profiles(default_side: int) -> list[Profile]:
        sizes, batches = options.size or [str(default_side)], options.batch_size or ["1"]
        return list(dict.fromkeys(parse_profile(size, batch) for size in sizes for batch in batches))

    # Mistakes show before anything is loaded.
    profiles(512)
    require_weights(existing(options.checkpoint))
    if options.comfyui and (options.dtype or options.config):
        raise TRTBuilderError("ComfyUI works out the dtype and the configuration itself. Leave out those options.")
    store, started = arguments.store_of(options), time.perf_counter()
    from ..hosts import targets

    if options.comfyui:
        found = {"unet": targets.for_comfyui(options.checkpoint, store, options.precision)}
    else:
        found = targets.for_diffusers(options.checkpoint, options.config, options.dtype, store, options.precision)
    label = found["unet"].architecture.label.removesuffix(" INT8").removesuffix(" FP8")
    wanted = profiles(_USUAL_SIDES.get(label, 512))
    requests = [found["unet"].request(profile, options.backend, options.precision) for profile in wanted]
    if "decoder" in found:
        requests.append(found["decoder"].request(found["decoder"].any_image, options.backend))
    try:
        jobs = []
        for request in {request.spec.name: request for request in requests}.values():
            jobs.append(JOBS.build(request, found["unet"].host))
            wait_with_bar(jobs[-1])
        for job in jobs if options.tune else ():
            if tuning := JOBS.tune_if_needed(job.wait(), job.request, job.host):
                wait_with_bar(tuning)
    finally:
        JOBS.cancel_all(store)
    from ..service.listing import as_text, listing

    result: dict[str, Any] = listing(store) | {"unreadable": {}, "seconds": round(time.perf_counter() - started, 1)}
    result["engines"] = [row for row in result["engines"] if row["name"] in {job.name for job in jobs}]
    return result, as_text(result, with_choices=False)


def wait_with_bar(job: Job) -> None:
    from tqdm import tqdm

    layout = "{desc} {bar} {percentage:3.0f}% {elapsed}{postfix}"
    with tqdm(total=1.0, desc=f"{job.task} {job.name}", bar_format=layout, mininterval=0.5, miniters=0) as bar:

        def show(job: Job) -> None:
            bar.set_postfix_str(job.stage, refresh=False)
            bar.update(job.progress - bar.n)

        job.wait(show)
        show(job)
