"""The calls of a VAE's decoder and encoder."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ...core.policy import USE_PYTORCH
from ...runtime.autoencoder import run_each_image
from .interceptor import ForwardInterceptor

HALVES = ("decoder", "encoder")


class Half(ForwardInterceptor):
    def __init__(self, vae: Any, name: str, *args: Any) -> None:
        super().__init__(getattr(vae, name), *args)
        self._name, self._vae = name, vae

    def forward(self, sample: Tensor, *rest: Any, **named: Any) -> Tensor:  # type: ignore[override]
        if not self.in_pipeline:
            self.next_image()
        accelerator = self.accelerator
        if sample.ndim != 4 or any(value is not None for value in (*rest, *named.values())):
            return accelerator.in_pytorch(lambda: self.own_forward(sample, *rest, **named), "The call has options.")
        # Tiles come in many sizes, none of which is worth a build.
        for_tiles = replace(self._preferences, when_no_engine_fits=USE_PYTORCH)
        accelerator.chooser.preferences = for_tiles if self._vae.use_tiling else self._preferences
        return run_each_image(accelerator, self._name, self.own_forward, sample, self.weights())
