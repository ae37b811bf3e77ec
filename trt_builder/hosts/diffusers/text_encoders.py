"""CLIP's layers as CUDA graphs. For 77 tokens, launching their kernels takes far longer than running them.

Each layer is a graph of its own, because transformers builds masks and collects hidden states in Python between them.
"""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from ...core.errors import NotCovered
from ...core.host import Host
from ...cuda.graphed import BufferPool
from ...cuda.graphs import LOCK, give_back_memory, keep_in_order
from ...cuda.torch_api import autocast_dtype
from ...models.layers import own_forward
from ...runtime.attachment import ModuleAttachment
from ...runtime.binding import Binding
from ...runtime.executor import Executor, Outcome
from ...runtime.guards.patches import find_patch
from ...runtime.host_block import HostBlock
from ...runtime.interception import OurForward, with_forwards
from ...weights.resident import ResidentWeights
from .lora import LoraLayers

MAX_SHAPES = 4
_HOST = Host("transformers")
# Its hooks on a layer's attention act only when attention maps are asked for.
_COLLECTOR = "transformers.utils.output_capturing"


class TextEncoder(ModuleAttachment):
    def __init__(self, network: Any) -> None:
        super().__init__(network)
        self._loras, self._outcome = LoraLayers(network), Outcome()
        layers = [layer for layer in network.modules() if type(layer).__name__ == "CLIPEncoderLayer"]
        self._forwards = {layer: OurForward.on(layer, self._layer_forward) for layer in layers}
        self._start_on(network.device)

    @property
    def replays(self) -> int:
        """The layers that were replayed in the latest image."""
        return self._outcome.replays

    @property
    def memory_on(self) -> torch.device | None:
        return self._device if self._executor.holds_memory else None

    def release(self, plans_too: bool = True) -> None:
        with LOCK:
            self._start_on(self._device)
            give_back_memory(self._device)

    @contextmanager
    def image(self) -> Iterator[None]:
        """Replay the encoder's layers for one image, unless it has another forward, as under CPU offload."""
        self._outcome = Outcome()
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
            if device != self._device:
                self._start_on(device)
            self._executor.next_image()
            with with_forwards({x: ours for x, ours in self._forwards.items() if "forward" not in vars(x)}):
                return type(network).forward(network, *args, **kwargs)

    def _start_on(self, device: torch.device) -> None:
        # The graphs get a pool of their own, which keeps no UNet's alive.
        self._device, self._executor = device, Executor(_HOST, device, BufferPool(weakref.WeakSet()))

    def _layer_forward(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with suppress(NotCovered):
            if isinstance(binding := self._executor.bind(layer, functools.partial(self._bind, layer)), Binding):
                segment = HostBlock(binding, args, kwargs, self.network.config._attn_implementation)
                return self._executor.run(segment, self._outcome)
        return own_forward(layer, *args, **kwargs)

    def _bind(self, layer: nn.Module) -> Binding:
        layers, lender = dict(layer.named_modules()), ResidentWeights(_HOST, self._device)
        return Binding(layer, layers, lender, find_patch(layers, _HOST.package, _COLLECTOR), MAX_SHAPES)
