"""TensorRT engines for diffusion models. Importing this loads neither torch, TensorRT nor ONNX."""

from typing import TYPE_CHECKING, TypeVar

from .core.errors import TRTBuilderError
from .core.names import canonical
from .core.profiles import Profile

if TYPE_CHECKING:
    from .runtime.report import Report

__all__ = ["Profile", "TRTBuilderError", "accelerate", "report", "restore"]
__version__ = "0.1.0"

Model = TypeVar("Model")


def accelerate(
    pipeline_or_unet: Model,
    *,
    profile: Profile | None = None,
    backend: str = "auto",
    wait: bool = True,
    precision: str = "default",
    vae: bool = True,
    tune: bool = False,
) -> Model:
    """Make a diffusers pipeline, its denoiser alone, or any module with repeated blocks run on engines.

    A UNet's engine is built for `profile` (by default the model's own size and one image) unless the store has it.
    A transformer's takes any size, and is built in its first call.
    With `wait=False` that happens in the background, and calls run in PyTorch meanwhile.
    `precision="int8"` or `"fp8"` trades accuracy for speed. `vae=False` leaves the VAE alone.
    `tune=True` also waits for the tuner, which otherwise works once the process is idle. Returns its argument.
    """
    from .hosts.diffusers import adapter

    backend, precision = canonical(backend), canonical(precision)
    adapter.accelerate(pipeline_or_unet, profile, backend, wait, precision=precision, vae=vae, tune=tune)
    return pipeline_or_unet


def restore(pipeline_or_unet: Model) -> Model:
    """Undo `accelerate`, and free its VRAM. The engines stay in the store. Returns its argument."""
    from .hosts.diffusers import adapter

    adapter.restore(pipeline_or_unet)
    return pipeline_or_unet


def report(pipeline_or_unet: object) -> "Report":
    """Return what ran for the latest image of an accelerated pipeline or UNet: which engines, or PyTorch and why."""
    from .hosts.diffusers import adapter

    return adapter.report(pipeline_or_unet)
