"""TensorRT engines for diffusion models. Importing this loads neither torch, TensorRT nor ONNX."""

from typing import TYPE_CHECKING, TypeVar

from .errors import TRTBuilderError
from .profiles import Profile

if TYPE_CHECKING:
    from .runtime.report import Report

__all__ = ["Profile", "TRTBuilderError", "accelerate", "report"]
__version__ = "0.1.0"

Model = TypeVar("Model")


def accelerate(
    pipeline_or_unet: Model,
    *,
    profile: Profile | None = None,
    backend: str = "auto",
    wait: bool = True,
    precision: str = "default",
) -> Model:
    """Make a diffusers `UNet2DConditionModel`, or the one in a pipeline, run on engines. Returns its argument.

    An engine for `profile` (by default the model's own size and one image) is built unless the store has it.
    With `wait=False` that happens in the background, and calls run in PyTorch meanwhile.
    `precision="fp8"` trades accuracy and VRAM for speed.
    """
    from .hosts.diffusers import adapter

    adapter.accelerate(pipeline_or_unet, profile, backend, wait, precision=precision)
    return pipeline_or_unet


def report(pipeline_or_unet: object) -> "Report":
    """What ran for the latest image of an accelerated UNet: which engines, or PyTorch and why."""
    from .hosts.diffusers import adapter

    return adapter.report(pipeline_or_unet)
