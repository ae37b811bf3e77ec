"""`trt-builder generate`."""

import argparse
import math
from pathlib import Path
from typing import Any

from ..core.errors import BadProfile
from ..core.paths import as_typed, existing
from ..core.profiles import UNET_STEPS
from ..core.sizes import parse_profile
from . import arguments

PURPOSE = "render a prompt to a PNG with diffusers, on engines"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_checkpoint(parser)
    parser.add_argument("prompt")
    parser.add_argument("--output", "-o", type=as_typed, default=Path("image.png"), help="default: image.png")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    parser.add_argument("--negative-prompt")
    parser.add_argument("--size", help="such as 1024x1024 (default: the init image's, or else the model's own)")
    parser.add_argument("--steps", type=int, help=f"default: {UNET_STEPS}, or a transformer's own")
    parser.add_argument("--guidance", type=float, help="the CFG scale (default: 7, or a transformer's own)")
    parser.add_argument("--seed", type=int, help="default: a random one")
    parser.add_argument("--init-image", type=as_typed, metavar="FILE", help="start from this image")
    parser.add_argument("--strength", type=float, default=0.75, help="how much of it is redrawn (default: 0.75)")
    parser.add_argument("--refiner", type=as_typed, metavar="CHECKPOINT", help="SDXL's refiner, for the last steps")
    parser.add_argument("--refiner-config", type=as_typed, metavar="FOLDER", help="as --config")
    parser.add_argument("--refiner-start", type=float, default=0.8, help="where it takes over (default: 0.8)")
    parser.add_argument("--tune", action="store_true", help="wait for the tuner first")
    arguments.add_engine(parser)


def run(options: argparse.Namespace) -> tuple[Any, str]:
    _check(options)
    size = None
    if options.size:
        if not (profile := parse_profile(options.size)).is_static:
            raise BadProfile(f"An image has one size, and {options.size!r} is a range. Type one like 1024x1024.")
        size = profile.width.opt, profile.height.opt
    from ..hosts.diffusers.render import render

    result = render(options, size, arguments.store_of(options))
    stages = [f"  {stage:<14}{seconds:8.2f} s" for stage, seconds in result["seconds"].items()]
    return result, "\n".join([result["report"], *stages, f"Wrote {result['output']}, with seed {result['seed']}."])


def _check(options: argparse.Namespace) -> None:
    for path in filter(None, (options.checkpoint, options.refiner)):
        existing(path)
    first = 1 - options.strength if options.init_image else 0
    steps = UNET_STEPS if options.steps is None else options.steps
    mistakes = arguments.output_mistakes(options.output, ".png", options.overwrite) | {
        "Give --steps from 1 to 1000.": not 1 <= steps <= 1000,
        "Give --guidance as a finite number.": not math.isfinite(options.guidance or 0),
        "Give --seed from 0 to 2**63.": not 0 <= (options.seed or 0) <= 2**63,
        "Give --strength above 0, and at most 1.": not 0 < options.strength <= 1,
        "No step is left at this --strength. Raise it, or --steps.": steps * (1 - first) < 1,
        f"Give --refiner-start above {first:g}, and below 1.": options.refiner
        and not first < options.refiner_start < 1,
    }
    arguments.raise_first(mistakes)
