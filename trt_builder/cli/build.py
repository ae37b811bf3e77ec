"""`trt-builder build`."""

import argparse
import time
from pathlib import Path
from typing import Any

from ..core.file_kinds import require_weights
from ..core.paths import as_typed, existing
from ..core.profiles import Profile
from ..core.sizes import parse_profile
from ..service.jobs import JOBS
from . import ahead, arguments
from .bars import wait_with_bar

PURPOSE = "build engines for ComfyUI's workflows, or for a checkpoint"

_USUAL_SIDES = {"SD 2": 768, "SDXL": 1024, "SDXL refiner": 1024, "Flux": 1024, "SD 3": 1024, "AuraFlow": 1024}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files = "workflows in API format (.json); or one .safetensors or .ckpt file, or a diffusers folder"
    parser.add_argument("files", type=as_typed, nargs="+", metavar="FILE", help=files)
    parser.epilog = "With workflows, all that follows -- is given to ComfyUI: use the server's own flags."
    parser.add_argument("--cpu", action="store_true", help="build engines that serve only the CPU")
    allowed = "for workflows: succeed though some stage cannot go on an engine"
    parser.add_argument("--allow-pytorch", action="store_true", help=allowed)
    arguments.add_config(parser)
    sizes = "such as 1024x1024 or 512-1024; repeat it for more engines (default: the model's own)"
    parser.add_argument("--size", action="append", help=sizes)
    parser.add_argument("--batch-size", action="append", help="such as 1 or 1-4; repeat it for more (default: 1)")
    parser.add_argument("--tune", action=argparse.BooleanOptionalAction, default=True, help="run the tuner too")
    arguments.add_comfyui(parser)
    arguments.add_engine(parser)


def run(options: argparse.Namespace) -> tuple[Any, str]:
    paths = [existing(path, "Name a workflow, a .safetensors file, or a diffusers folder.") for path in options.files]
    if all(path.is_file() and path.suffix.lower() == ".json" for path in paths):
        return ahead.run(options, paths)
    mistakes: dict[str, object] = {
        "Name one checkpoint, or only workflows.": len(paths) > 1,
        "ComfyUI's flags and --allow-pytorch are for workflows. Leave them out.": options.host_flags
        or options.allow_pytorch,
        "ComfyUI works out the dtype and the configuration itself. Leave out those options.": options.comfyui
        and (options.dtype or options.config),
    }
    arguments.raise_first(mistakes)
    return _for_a_checkpoint(options, paths[0])


def _for_a_checkpoint(options: argparse.Namespace, path: Path) -> tuple[Any, str]:
    def profiles(default_side: int) -> list[Profile]:
        sizes, batches = options.size or [str(default_side)], options.batch_size or ["1"]
        return list(dict.fromkeys(parse_profile(size, batch) for size in sizes for batch in batches))

    # Mistakes show before anything is loaded.
    profiles(512)
    require_weights(path)
    store, started = arguments.store_of(options), time.perf_counter()
    from ..hosts import targets

    if options.comfyui:
        found = {"unet": targets.for_comfyui(path, store, options.precision)}
    else:
        found = targets.for_diffusers(path, options.config, options.dtype, store, options.precision, options.cpu)
    arguments.require_a_card(options.cpu or found["unet"].device.type != "cpu")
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
