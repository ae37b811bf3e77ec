"""What to measure."""

import argparse
from dataclasses import dataclass

from .. import backends
from ..core.errors import TRTBuilderError
from ..core.names import canonical
from ..core.profiles import Profile
from .transformers import REQUESTS

HOSTS = ("comfyui", "webui", "forge", "neo", "diffusers")
FILES = (INT8_FILE := "int8", FP8_FILE := "fp8", GGUF_FILE := "q4_k")
ENCODERS = "qwen3-4b", "qwen3-8b", "qwen3-32b", "gemma3-12b", "umt5"
STAGES = *ENCODERS, "clip-vision", "esrgan", "ltx-upscaler", "h3-vae", "qwen21-vae", "h3-audio-vae", "ltx25-vae"
SIDES = {"sd15": 512, "sd21": 768, "sdxl": 1024, "refiner": 1024, "small": 64}

STOCK, EAGER_GRAPH, COMPILE_NODE, COMPILE_GRAPH = "stock", "eager_graph", "compile_node", "compile_graph"
OURS, OURS_WHOLE, OURS_TORCH, OURS_FP8 = "ours", "ours_whole_blocks", "ours_torch", "ours_fp8"
OURS_INT8 = "ours_int8"
STOCK_FP8 = "stock_fp8"
FIRST_START = "first_start"
EMPTY_STORE, FULL_STORE, HALF_ON_THE_CARD, RESIDENT = "empty store", "full store", "half on the card", "resident"
DAYS = tuple(f"{way}, {card}" for way in (STOCK, EMPTY_STORE, FULL_STORE) for card in (HALF_ON_THE_CARD, RESIDENT))
"""The phases of `--day`, in their order. The fourth fills the store."""
ALWAYS = (STOCK, EAGER_GRAPH, OURS)
OPTIONAL = (COMPILE_NODE, COMPILE_GRAPH, OURS_WHOLE, OURS_TORCH, OURS_FP8, OURS_INT8)


@dataclass(frozen=True)
class Options:
    arch: str
    width: int
    height: int
    batch_size: int
    steps: int
    rounds: int
    backend: str
    ways: tuple[str, ...]
    tune: bool
    dynamic_vram: bool
    workflows: bool = False
    host: str = "comfyui"
    frames: int = 1
    vram: float = 0.0
    cfg: float | None = None
    blocks: int | None = None
    restart: bool = True
    file: str | None = None
    pixels: bool = False
    triton: bool = True
    lora: int = 0
    tokens: int | None = None
    start_image: bool = False
    day: int = 0
    stage: str | None = None
    whole_wait: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "--arch", type=canonical, choices=[*SIDES, *REQUESTS], help="'small' is a cut-down SD 1.5, for the CPU"
    )
    what.add_argument("--stage", type=str.lower, choices=STAGES, help="time a network beside the model, at three sizes")
    what.add_argument("--engines", type=int, metavar="N", help="time the pack's import, and a store of N engines")
    parser.add_argument("--host", type=canonical, choices=HOSTS, default=HOSTS[0])
    parser.add_argument("--width", type=int, help="in pixels (default: the model's own)")
    parser.add_argument("--height", type=int, help="in pixels (default: the model's own)")
    parser.add_argument("--frames", type=int, help="for video (default: the model's own)")
    parser.add_argument("--cfg", type=float, help="in ComfyUI (default: the model's own)")
    parser.add_argument("--blocks", type=int, metavar="N", help="cut a transformer to N blocks of each kind")
    parser.add_argument("--file", type=canonical, choices=FILES, help="a transformer's format (default: bfloat16)")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="give a transformer's blocks a LoRA")
    parser.add_argument("--tokens", type=int, metavar="N", help="of a transformer's prompt (default: the model's own)")
    parser.add_argument("--start-image", action="store_true", help="make the video from an image, or edit one")
    parser.add_argument("--vram", type=float, default=0.0, metavar="GIB", help="also time a smaller card")
    parser.add_argument("--batch-size", type=int, default=1, help="images at once (default: 1)")
    parser.add_argument("--steps", type=int, default=20, help="of each image (default: 20)")
    parser.add_argument("--rounds", type=int, default=5, help="timed images for each way (default: 5)")
    parser.add_argument("--backend", type=canonical, choices=backends.NAMES, default=backends.AUTO)
    parser.add_argument(
        "--also",
        nargs="*",
        choices=OPTIONAL,
        help=f"ways beside {', '.join(ALWAYS)} (default: all that suit the other options)",
    )
    parser.add_argument("--tune", action=argparse.BooleanOptionalAction, default=True, help="wait for the tuner")
    parser.add_argument(
        "--dynamic-vram", action=argparse.BooleanOptionalAction, default=True, help="ComfyUI's default on a GPU"
    )
    parser.add_argument(
        "--restart", action=argparse.BooleanOptionalAction, default=True, help="also time each way in a new process"
    )
    parser.add_argument("--no-triton", dest="triton", action="store_false", help="as if it were not installed")
    parser.add_argument("--workflows", action="store_true", help="also time LoRAs, a ControlNet, nodes and the VAE")
    parser.add_argument(
        "--day",
        type=int,
        nargs="?",
        const=30,
        metavar="N",
        help="replay a day's use instead, of N images (default: 30)",
    )
    parser.add_argument("--pixels", action="store_true", help="also time decoding, and the sampler's start to pixels")
    parser.add_argument("--whole-wait", action="store_true", help="time the wait from a new prompt to pixels instead")


def from_arguments(given: argparse.Namespace) -> Options:
    if given.stage:
        if given.file == GGUF_FILE or given.host != "comfyui" or given.rounds < 1:
            raise TRTBuilderError("--stage is for ComfyUI. Give --rounds of 1 or more, and no --file but int8 or fp8.")
        facts = given.rounds, given.backend, (), given.tune, given.dynamic_vram
        return Options("small", 64, 64, 1, 2, *facts, file=given.file, stage=given.stage)
    usual = REQUESTS[given.arch].size if given.arch in REQUESTS else (SIDES[given.arch], SIDES[given.arch], 1)
    asked = given.width, given.height, given.frames
    width, height, frames = (own if size is None else size for size, own in zip(asked, usual, strict=True))
    Profile.of(width, height, given.batch_size, frames=frames)
    if given.steps < 2 or given.rounds < 1:
        raise TRTBuilderError("There is nothing to time. Give --steps of 2 or more, and --rounds of 1 or more.")
    if given.blocks is not None and given.blocks < 2:
        raise TRTBuilderError("Blocks are found by their repeating. Give --blocks of 2 or more.")
    if given.vram and not given.restart:
        raise TRTBuilderError("A smaller card is timed after the restart. Leave out --vram or --no-restart.")
    other_precisions, compiling = {OURS_FP8, OURS_INT8}, {COMPILE_NODE, COMPILE_GRAPH}
    unsuited = (other_precisions if given.file else set()) | (set() if given.triton else compiling)
    also = [way for way in OPTIONAL if way not in unsuited] if given.also is None else given.also
    if given.file and (given.arch not in REQUESTS or other_precisions & set(also)):
        raise TRTBuilderError("--file is for transformers. Name one, and list no way at another precision in --also.")
    if (given.lora or given.tokens is not None) and (
        given.arch not in REQUESTS or given.host not in ("comfyui", "neo")
    ):
        raise TRTBuilderError(
            "--lora and --tokens are for transformers in ComfyUI and Neo. For a UNet's LoRAs, add --workflows."
        )
    if given.day is not None and not (given.day > 0 and given.lora):
        raise TRTBuilderError("A day has images, and changes its LoRAs. Give --day of 1 or more, and --lora.")
    if given.lora < 0 or (given.tokens is not None and given.tokens < 1):
        raise TRTBuilderError("Give --lora and --tokens of 1 or more.")
    if given.start_image and given.arch not in (videos := [name for name, each in REQUESTS.items() if each.start]):
        raise TRTBuilderError(f"--start-image is for {', '.join(videos)}. Name one, or leave it out.")
    encoded = [name for name, each in REQUESTS.items() if each.encoder]
    if given.whole_wait and (given.arch not in encoded or given.host != "comfyui"):
        raise TRTBuilderError(f"--whole-wait is for {', '.join(encoded)} in ComfyUI. Name one, or use --pixels.")
    if given.whole_wait and given.day:
        raise TRTBuilderError("--whole-wait and --day are runs of their own. Give one of them.")
    if not given.triton and (given.host != "comfyui" or compiling & set(also)):
        raise TRTBuilderError("--no-triton is for ComfyUI. List no way that compiles in --also.")
    ways = tuple(dict.fromkeys((*ALWAYS, *also)))
    return Options(
        arch=given.arch,
        width=width,
        height=height,
        batch_size=given.batch_size,
        steps=given.steps,
        rounds=given.rounds,
        backend=given.backend,
        ways=ways,
        tune=given.tune,
        dynamic_vram=given.dynamic_vram,
        workflows=given.workflows,
        host=given.host,
        frames=frames,
        vram=given.vram,
        cfg=given.cfg,
        blocks=given.blocks,
        restart=given.restart,
        file=given.file,
        pixels=given.pixels,
        whole_wait=given.whole_wait,
        triton=given.triton,
        lora=given.lora,
        tokens=given.tokens,
        start_image=given.start_image,
        day=given.day or 0,
    )
