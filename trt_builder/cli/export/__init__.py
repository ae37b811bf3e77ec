"""`trt-builder export`."""

import argparse
from typing import Any

from ...core.errors import TRTBuilderError
from ...core.names import canonical
from ...core.paths import as_typed, existing
from .. import arguments

PURPOSE = "write a checkpoint's UNet as standard ONNX, with its weights"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_checkpoint(parser)
    parser.add_argument("output", type=as_typed, help="a new or empty folder")
    parser.add_argument(
        "--dtype", type=canonical, choices=("float16", "float32"), default="float16", help="default: float16"
    )
    parser.add_argument("--text-encoders", action="store_true", help="also write the text encoders and tokenizers")
    parser.add_argument("--vae", action="store_true", help="also write the VAE's decoder and encoder")


def run(options: argparse.Namespace) -> tuple[Any, str]:
    path, output = existing(options.checkpoint), options.output.absolute()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise TRTBuilderError(f"{output} is in use. Name a new or empty folder.")
    from .folder import export

    result = export(path, options.config, output, options.dtype, options.text_encoders, options.vae)
    lines = [
        f"{row['file']}: {row['dtype']}, {row['bytes'] / 1e6:,.0f} MB, relative error {row['relative_error']:.1e}"
        for row in result["models"]
    ]
    return result, "\n".join(
        [f"Wrote {output}, with a peak of {result['peak_ram_bytes'] / 1e9:.1f} GB of RAM:", *lines]
    )
