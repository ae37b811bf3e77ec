"""What to build for a checkpoint on disk, with no host running."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.errors import BadCheckpoint, TRTBuilderError, summary
from ..core.paths import existing
from ..core.precisions import DEFAULT_PRECISION
from ..service.orders import Target
from ..store import Store
from .comfyui import headless

if TYPE_CHECKING:
    import torch


def default_device(cpu: bool = False) -> "torch.device":
    import torch

    on_a_card = not cpu and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_a_card else torch.device("cpu")


def for_diffusers(
    path: Path | str,
    config: Path | None,
    dtype: str | None,
    store: Store,
    precision: str = DEFAULT_PRECISION,
    cpu: bool = False,
) -> dict[str, Target]:
    """Return the "unet", and the VAE's "decoder" where the checkpoint describes one."""
    path = existing(path)
    from .diffusers.checkpoints import Checkpoint
    from .diffusers.describe import at_precision
    from .diffusers.host import HOST

    device = default_device(cpu)
    architectures = Checkpoint(path, config).architectures(dtype or ("float16" if device.type == "cuda" else "float32"))
    architectures["unet"] = at_precision(architectures["unet"], precision)
    return {name: Target(architecture, HOST, device, store) for name, architecture in architectures.items()}


def start_comfyui(root: Path, cpu: bool = False) -> Store:
    """Start ComfyUI, before torch is imported, and return its store."""
    try:
        headless.start(headless.checked_root(root), cpu=cpu or not headless.has_gpu())
    except ImportError as error:
        raise TRTBuilderError(f"ComfyUI does not load ({summary(error)}). Run this with its own Python.") from error
    from .comfyui import running

    return running.store()


def for_comfyui(path: Path | str, store: Store, precision: str = DEFAULT_PRECISION) -> Target:
    """Describe a checkpoint as ComfyUI's own loader has it. That reads pickles as weights only."""
    import comfy.diffusers_load

    from .checkpoint_files import raise_the_cause
    from .comfyui.adapters.building import described

    path = existing(path)
    try:
        if path.is_dir():
            model = comfy.diffusers_load.load_diffusers(str(path), output_vae=False, output_clip=False)[0]
        else:
            model = headless.load_checkpoint(path)
    except Exception as error:  # Its loader raises what it likes.
        raise_the_cause(path)
        raise BadCheckpoint(f"ComfyUI cannot load {path.name} ({summary(error)}). Name a whole checkpoint.") from error
    return replace(described(model, precision)[1], store=store)
