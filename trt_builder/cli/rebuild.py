"""`trt-builder rebuild`."""

import argparse
from typing import Any

from ..core.errors import TRTBuilderError
from ..core.host import Host
from ..service.jobs import JOBS
from ..service.orders import rebuild, spec_to_rebuild
from . import arguments
from .bars import wait_with_bar

PURPOSE = "build an engine anew for this machine, be it damaged or from another card or TensorRT"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("engine", help="its name, as `list` shows it")
    arguments.add_comfyui(parser)
    arguments.add_store(parser)


def run(options: argparse.Namespace) -> tuple[Any, str]:
    store = arguments.store_of(options)
    name = spec_to_rebuild(store, options.engine).architecture.host
    if name in ("webui", "forge"):
        raise TRTBuilderError(f"This engine is for {name}. Choose it in the TensorRT tab there, and press Rebuild.")
    if name == "comfyui" and not options.comfyui:
        raise TRTBuilderError("This engine is for ComfyUI. Name that folder with --comfyui, and use its Python.")
    from ..hosts.comfyui import running
    from ..hosts.targets import default_device

    job = rebuild(store, options.engine, name, running.host() if name == "comfyui" else Host(name), default_device())
    try:
        wait_with_bar(job)
    finally:
        JOBS.cancel_all(store)  # The host tunes it when it is first used.
    return {"rebuilt": options.engine, "engine": job.name}, str(job)
