"""Arguments that several commands take."""

import argparse
from pathlib import Path

from .. import backends
from ..core.errors import TRTBuilderError
from ..core.names import canonical
from ..core.paths import as_typed
from ..core.precisions import DEFAULT_PRECISION, PRECISIONS
from ..hosts.config import DTYPES
from ..store import Store


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=as_typed, help="a .safetensors or .ckpt file, or a diffusers folder")
    add_config(parser)


def add_config(parser: argparse.ArgumentParser) -> None:
    purpose = "for a single file: a diffusers folder of the same architecture (default: its configuration on the Hub)"
    parser.add_argument("--config", type=as_typed, metavar="FOLDER", help=purpose)


def add_comfyui(parser: argparse.ArgumentParser, purpose: str = "build for this ComfyUI, and into its store") -> None:
    parser.add_argument("--comfyui", type=as_typed, metavar="FOLDER", help=purpose)


def add_engine(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", type=canonical, choices=backends.NAMES, default=backends.AUTO)
    parser.add_argument("--precision", type=canonical, choices=PRECISIONS, default=DEFAULT_PRECISION)
    parser.add_argument(
        "--dtype", type=canonical, choices=DTYPES, help="of diffusers' weights (default: float16 on a GPU)"
    )
    add_store(parser)


def add_store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--store", type=as_typed, metavar="FOLDER", help="in place of the default store")


def output_mistakes(output: Path, suffix: str, overwrite: bool) -> dict[str, object]:
    return {
        f"--output must end in {suffix}.": output.suffix.lower() != suffix,
        f"{output} exists. Name another --output, or add --overwrite.": output.exists() and not overwrite,
        f"There is no folder {output.parent}. Make it, or name another --output.": not output.parent.is_dir(),
    }


def raise_first(mistakes: dict[str, object]) -> None:
    """Raise the first mistake. `mistakes` has each message, and whether that mistake was made."""
    if mistake := next((text for text, made in mistakes.items() if made), None):
        raise TRTBuilderError(mistake)


def require_a_card(is_there: bool) -> None:
    if not is_there:
        raise TRTBuilderError(
            "No NVIDIA card is found, so an engine would serve only the CPU. Build where the server's kind of card is: "
            "`docker build` has none, and `docker run --gpus all` has. To build for the CPU, add --cpu."
        )


def store_of(options: argparse.Namespace) -> Store:
    """Return the store that the options name. With --comfyui this starts that, so call it before importing torch."""
    from ..hosts.targets import start_comfyui

    root = getattr(options, "comfyui", None)
    default = start_comfyui(root, getattr(options, "cpu", False)) if root else Store.default()
    return Store(options.store) if options.store else default
