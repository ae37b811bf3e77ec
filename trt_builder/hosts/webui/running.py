"""The WebUI or Forge that is running: its backend, its store, and whether it is at work."""

import importlib
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.errors import UnsupportedModel
from ...core.host import Architecture, Host
from ...models import FAMILIES
from ...service.orders import Target
from ...store import Store


def is_forge() -> bool:
    return "modules_forge" in sys.modules


def refusal() -> str | None:
    """Return why this host is not supported, if it has neither WebUI's UNet nor Forge's."""
    if is_forge() and "ldm_patched" in sys.modules and "backend" not in sys.modules:
        return "Forge Classic and reForge are not supported, so no engine runs here. Use Forge Neo, Forge or WebUI."
    return None


def adapter() -> Any:
    return importlib.import_module("..forge.adapter" if is_forge() else ".adapter", __package__)


def store() -> Store:
    from modules import paths

    return Store.default(Path(paths.models_path, "tensorrt"))


def host(architecture: Architecture | None = None) -> Host:
    return replace(adapter().host(architecture), busy=_is_busy, builder="the TensorRT tab")


def target(model: Any) -> Target:
    architecture = adapter().describe(model)
    return Target(architecture, host(architecture), adapter().device(), store())


def loaded_target() -> Target:
    """Describe the checkpoint at the top of the page. Forge loads that only when it is first needed."""
    from modules import call_queue, sd_models, shared

    if is_forge() and sd_models.model_data.forge_hash != str(sd_models.model_data.forge_loading_parameters):
        from modules_forge import main_thread

        with call_queue.queue_lock:
            main_thread.run_and_wait_result(sd_models.forge_model_reload)
    if shared.sd_model is None:
        raise UnsupportedModel("No checkpoint is loaded. Choose one at the top of the page.")
    if FAMILIES[(found := target(shared.sd_model)).architecture.family].traced:
        raise UnsupportedModel(
            f"The engine for {found.architecture.label} takes any size, and is built from an image. Set When no engine "
            "fits to 'build in background', and generate one."
        )
    return found


def _is_busy() -> bool:
    from modules import progress, shared

    return bool(shared.state.job or progress.pending_tasks)
