"""The calls of a transformer, whose blocks are traced."""

import functools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...core.errors import NotCovered
from ...core.host import Architecture
from ...core.profiles import PIXELS_PER_LATENT, USUAL_TOKENS, CallShape
from ...core.reasons import Code, Reason
from ...core.tree_spec import tensors_in
from ...runtime.call import Call
from ...weights.moving import MovingWeights
from . import attention
from .denoisers import Denoiser, Int8Denoiser
from .describe import blocks_of, describe_denoiser
from .hooks import HookedBlocks, execution_device, group_of, is_learning_the_order
from .own_code import OwnCode

_PIXELS_PER_TOKEN = 2 * PIXELS_PER_LATENT


class Transformer(Denoiser):
    def __init__(self, network: Any, *args: Any) -> None:
        super().__init__(network, *args)
        self._hooked = HookedBlocks()
        with self._loras.bypassed(every=True):
            self._code = OwnCode(blocks_of(network))
        self._state, self._was_called = self._code.packages and self._code.state(), False

    def leave(self) -> None:
        self._code.leave()
        super().leave()

    def next_image(self) -> None:
        super().next_image()
        vars(self).pop("_attending", None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given, network = self.arguments_of(args, kwargs), self.accelerator.network
        original, tensors = functools.partial(self.own_forward, *args, **kwargs), tensors_in(list(given.values()))
        if not tensors:
            return self.accelerator.in_pytorch(original, Code.NO_BLOCK(Code.NO_TENSOR()))
        latent = tensors[0]
        self.notice_new_image(latent.shape[1:], _timestep_in(given))
        if obstacle := self._state and self._obstacle_in_own_code():
            return self.accelerator.in_pytorch(original, obstacle)
        by_layer = group_of(self.first_layer)
        if by_layer.offload_to_disk_path if by_layer else execution_device(self.first_layer):
            return self.accelerator.in_pytorch(original, Code.NOT_IN_RAM())
        if by_layer and is_learning_the_order(self.network):
            return self.accelerator.in_pytorch(original, Code.LEARNING_THE_ORDER())
        try:
            backend = attention.backend_of(self._attending)
        except NotCovered as error:
            return self.accelerator.in_pytorch(original, error.reason)
        attention_set = attention.chosen.set(backend)
        try:
            blocks = network.first_blocks
            with (
                self.loras_merged(given),
                self._hooked.opened(blocks),
                self._hooked.without_layers_hooks(blocks),
            ):
                dtype = latent.dtype if latent.is_floating_point() else getattr(torch, network.dtype)
                call = Call(original=original, shape=_size_of(latent), device=latent.device, dtype=dtype)
                is_offloaded = bool(by_layer) or isinstance(network.lender, MovingWeights)  # Then VRAM is short.
                return self.accelerator.run(
                    replace(call, weights=self.weights(), attention=backend, allows_graphs=not is_offloaded)
                )
        finally:
            attention.chosen.reset(attention_set)

    @functools.cached_property
    def _attending(self) -> list[Any]:
        return [layer for layer in self.network.modules() if hasattr(layer, "processor")]

    def architecture_at(self, dtype: str) -> Architecture:
        return describe_denoiser(self.network, self._preferences.precision, self._target.host)

    def _obstacle_in_own_code(self) -> Reason | None:
        if self._code.state() != self._state:
            return Code.OWN_STATE_CHANGED()
        is_first, self._was_called = not self._was_called, True
        return Code.OWN_CODE_WATCHED() if is_first else None


class Int8Transformer(Int8Denoiser, Transformer):
    pass


def _timestep_in(given: dict[str, Any]) -> Any:
    """Return a time that falls within an image. Z-Image counts its own upwards."""
    time = given.get("timestep", given.get("t"))
    if not isinstance(time, Tensor | int | float):
        return 0
    return time if "timestep" in given else -time


def _size_of(latent: Tensor) -> CallShape:
    """Return a call's shape, for names and reports. Of an image that comes as tokens, only the area is known."""
    if latent.ndim <= 3:
        side = math.isqrt(latent.shape[1:2].numel()) * _PIXELS_PER_TOKEN
        return CallShape(latent.shape[:1].numel(), side, side, USUAL_TOKENS)
    return CallShape(1, latent.shape[-1] * PIXELS_PER_LATENT, latent.shape[-2] * PIXELS_PER_LATENT, USUAL_TOKENS)
