"""`trt-builder ui`."""

import argparse
from typing import Any

from ..core.errors import TRTBuilderError
from ..core.host import Host
from ..core.packages import install_command, is_importable
from ..core.paths import config_folder
from ..service.jobs import JOBS
from ..service.orders import Target
from . import arguments

PURPOSE = "serve the page that builds and lists engines, to this machine alone"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help="default: the first free one from 7860")
    arguments.add_comfyui(parser)
    arguments.add_config(parser)
    arguments.add_store(parser)


def run(options: argparse.Namespace) -> tuple[Any, str]:
    if not is_importable("gradio"):
        raise TRTBuilderError(f"The page needs Gradio. Run: {install_command('gradio')}")
    if options.port is not None and not 0 < options.port < 65536:
        raise TRTBuilderError(f"There is no port {options.port}. Choose one from 1 to 65535.")
    options.config = options.config and config_folder(options.config)
    store = arguments.store_of(options)
    from ..hosts import targets
    from ..hosts.comfyui import running
    from ..ui.actions import Actions
    from ..ui.page import page

    def target(checkpoint: str) -> Target:
        if options.comfyui:
            return targets.for_comfyui(checkpoint, store)
        return targets.for_diffusers(checkpoint, options.config, None, store)["unet"]

    state = f"Engines are built for {'ComfyUI' if options.comfyui else 'diffusers'}, and kept in {store.home}."
    name, host = ("comfyui", running.host) if options.comfyui else ("diffusers", lambda: Host("diffusers"))
    blocks = page(Actions(store, targets.default_device(), target, lambda: state, name, host), asks_for_checkpoint=True)
    try:
        blocks.launch(server_name="127.0.0.1", server_port=options.port, share=False)
    except OSError as error:
        taken = f"Port {options.port} is" if options.port else "The ports from 7860 on are"
        raise TRTBuilderError(f"{taken} in use, or not allowed. Choose another with --port.") from error
    finally:
        JOBS.cancel_all(store)
    return {}, "Stopped."
