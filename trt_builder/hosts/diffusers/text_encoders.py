"""CLIP's layers as CUDA graphs. For 77 tokens, launching their kernels takes far longer than running them.

Each layer is a graph of its own, because transformers builds masks and collects hidden states in Python between them.
"""

import logging
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...core.errors import NotCovered
from ...core.lru import keep_recent
from ...core.tree_spec import flatten, unflatten
from ...cuda.graphs import LOCK, Siblings, capture, fill, give_back_memory, keep_in_order, own_stream
from ...cuda.torch_api import autocast_dtype
from ...runtime.attachment import ModuleAttachment
from ...runtime.guards.patches import find_patches
from ...runtime.guards.watch import Watch
from ...runtime.interception import with_forwards
from .lora import LoraLayers

MAX_SHAPES = 4
# Its hooks on a layer's attention act only when attention maps are asked for.
_COLLECTOR = "transformers.utils.output_capturing"

log = logging.getLogger(__name__)

_Replay = Callable[[list[torch.Tensor]], Any]


class TextEncoder(ModuleAttachment):
    def __init__(self, network: Any) -> None:
        super().__init__(network)
        self._loras = LoraLayers(network)
        self._layers: dict[nn.Module, _Layer] = {}
        self._device, self._attention = network.device, ""
        self.replays = 0
        """Of layers, in the latest image."""

    @property
    def memory_on(self) -> torch.device | None:
        return self._device if self._layers else None

    def release(self, plans_too: bool = True) -> None:
        with LOCK:
            device, self._layers = self.memory_on, {}
            if device:
                give_back_memory(device)

    @contextmanager
    def image(self) -> Iterator[None]:
        """One that has another forward, as under CPU offload, is left alone."""
        self.replays = 0
        with with_forwards({} if "forward" in vars(self.network) else {self.network: self._forward}):
            yield

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        network, device = self.network, self.network.device
        attention = network.config._attn_implementation
        plain = attention in ("sdpa", "eager") and not (network.training or torch.is_grad_enabled())
        maps = kwargs.get("output_attentions") or network.config.output_attentions
        if not plain or maps or autocast_dtype(device.type) or device.type == "meta":
            return type(network).forward(network, *args, **kwargs)
        with LOCK, self._loras.bypassed():
            keep_in_order(device)
            if not self._layers or (device, attention) != (self._device, self._attention):
                siblings: Siblings = weakref.WeakSet()  # A pool of their own, which keeps no UNet's alive.
                layers = [layer for layer in network.modules() if type(layer).__name__ == "CLIPEncoderLayer"]
                self._layers = {layer: _Layer(layer, self, siblings) for layer in layers}
                self._device, self._attention = device, attention
            with with_forwards({x: ours.forward for x, ours in self._layers.items() if "forward" not in vars(x)}):
                return type(network).forward(network, *args, **kwargs)


class _Layer:
    def __init__(self, layer: nn.Module, owner: TextEncoder, siblings: Siblings) -> None:
        self._layer, self._owner, self._siblings = layer, owner, siblings
        self._watch: Watch | None = None
        self._plain = False
        self._replays: dict[Hashable, _Replay] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._watch is None or self._watch.changed():
            self._watch, self._plain = Watch(self._layer), not find_patches(self._layer, "transformers", _COLLECTOR)
            self._replays.clear()
        try:
            if self._plain:
                tree, inputs = flatten([args, kwargs])
                key = str(tree), *(tensor.shape for tensor in inputs)
                replay = self._replays.get(key) or self._capture(tree, inputs)
                result = keep_recent(self._replays, key, replay, MAX_SHAPES)(inputs)
                self._owner.replays += 1
                return result
        except (NotCovered, RuntimeError):
            log.debug("A text encoder's layer runs without a graph", exc_info=True)
            self._plain = False
        return type(self._layer).forward(self._layer, *args, **kwargs)

    def _capture(self, tree: Any, inputs: list[torch.Tensor]) -> _Replay:
        layer, device = self._layer, inputs[0].device

        def forward() -> tuple[Any, list[torch.Tensor]]:
            args, kwargs = unflatten(tree, buffers)
            return flatten(type(layer).forward(layer, *args, **kwargs))

        with torch.inference_mode():
            buffers = [tensor.clone() for tensor in inputs]
            with own_stream(device):
                result, outputs = forward()
            step = capture(lambda: fill(outputs, forward()[1]), device, self._siblings)

        def replay(given: list[torch.Tensor]) -> Any:
            with torch.inference_mode():
                fill(buffers, given)
                step()
            return unflatten(result, [output.clone() for output in outputs])

        return replay
