"""The calls of a VAE's decoder and encoder."""

import functools
from typing import Any

from torch import Tensor

from ..vaes import run_half
from .interceptor import ForwardInterceptor


class Half(ForwardInterceptor):
    def __init__(self, vae: Any, name: str, *args: Any) -> None:
        super().__init__(getattr(vae, name), *args)
        self._name = name

    def forward(self, sample: Tensor, *rest: Any, **named: Any) -> Tensor:  # type: ignore[override]
        if not self.in_pipeline and all(each is None for each in named.get("feat_cache") or ()):
            self.next_image()
        work = functools.partial(self.own_forward, sample, *rest, **named)
        return run_half(self.accelerator, self._name, work, sample, self.weights())
