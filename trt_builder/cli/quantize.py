"""`trt-builder quantize`."""

import argparse
from typing import Any

from ..core.file_kinds import require_weights
from ..core.paths import as_typed, existing
from ..hosts.comfyui.headless import find_comfyui
from .arguments import output_mistakes, raise_first

PURPOSE = "write a checkpoint or a diffusion model as an INT8 file that ComfyUI loads"
_SUFFIX = ".safetensors"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=as_typed, help="a .safetensors or .ckpt file in 16 or 32 bits")
    parser.add_argument("--output", "-o", type=as_typed, help=f"default: beside it, ending in _int8{_SUFFIX}")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    parser.add_argument("--comfyui", type=as_typed, metavar="FOLDER", help="default: the one that holds the pack")


def run(options: argparse.Namespace) -> tuple[Any, str]:
    source, comfyui = existing(options.checkpoint), options.comfyui or find_comfyui()
    output = options.output or source.with_name(f"{source.stem}_int8{_SUFFIX}")
    mistakes = {
        f"{source} is a folder. Name one file.": source.is_dir(),
        "The output would replace the original. Name another --output.": output.exists() and output.samefile(source),
        **output_mistakes(output, _SUFFIX, options.overwrite),
        "This needs ComfyUI. Name its folder with --comfyui, and use its Python.": comfyui is None,
    }
    raise_first(mistakes)
    require_weights(source)
    from ..hosts.targets import start_comfyui

    start_comfyui(comfyui)  # type: ignore[arg-type]
    from ..hosts.comfyui.weights.quantizing import quantize_file

    layers, before, after = quantize_file(source, output), source.stat().st_size, output.stat().st_size
    result = {"output": str(output), "layers": layers, "bytes_before": before, "bytes": after}
    return result, f"Wrote {output}, with {layers} layers in INT8: {after / 1e6:,.0f} MB, from {before / 1e6:,.0f}."
