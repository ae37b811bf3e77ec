"""The calls of a VAE's decoder and encoder."""

import functools
from typing import Any

from torch import Tensor

from ...runtime.autoencoder import run_chunks, run_each_image
from .interceptor import ForwardInterceptor


class Half(ForwardInterceptor):
    def __init__(self, vae: Any, name: str, *args: Any) -> None:
        super().__init__(getattr(vae, name), *args)
        self._name = name

    def forward(self, sample: Tensor, *rest: Any, **named: Any) -> Tensor:  # type: ignore[override]
        if not self.in_pipeline and all(each is None for each in named.get("feat_cache") or ()):
            self.next_image()
        accelerator, work = self.accelerator, functools.partial(self.own_forward, sample, *rest, **named)
        if accelerator.network.family.block_by_block:
            return run_chunks(accelerator, self._name, work, sample, self.weights())
        if sample.ndim != 4 or any(value is not None for value in (*rest, *named.values())):
            return accelerator.in_pytorch(work, "The call has options.")
        return run_each_image(accelerator, self._name, self.own_forward, sample, self.weights())
