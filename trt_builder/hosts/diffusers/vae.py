"""The calls of a VAE's decoder and encoder."""

from typing import Any

from torch import Tensor

from ..vaes import run_each_image, run_half
from .interceptor import ForwardInterceptor


class Half(ForwardInterceptor):
    def __init__(self, vae: Any, name: str, *args: Any) -> None:
        super().__init__(getattr(vae, name), *args)
        self._name = name

    def forward(self, sample: Tensor, *rest: Any, **named: Any) -> Tensor:  # type: ignore[override]
        if not self.in_pipeline and all(each is None for each in named.get("feat_cache") or ()):
            self.next_image()
        has_options = any(each is not None for each in (*rest, *named.values()))
        is_plain = self.accelerator.selector.target.architecture.is_image_vae and not has_options
        run = run_each_image if is_plain else run_half
        return run(self.accelerator, self._name, lambda x: self.own_forward(x, *rest, **named), sample, self.weights())
