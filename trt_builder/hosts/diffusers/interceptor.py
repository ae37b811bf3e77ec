"""Our forward on one network of a pipeline. It lies inside the hook of CPU offload, and outside all else."""

import functools
import types
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from ...core.errors import TRTBuilderError
from ...core.host import Architecture
from ...core.records import dtype_name
from ...core.tree_spec import tensors_in
from ...models.transformers import DIFFUSERS_TRANSFORMER
from ...runtime.accelerator import Accelerator
from ...runtime.attachment import ModuleAttachment
from ...runtime.factory import accelerator_for, bind_network
from ...runtime.guards.fingerprint import Fingerprint, weights_of
from ...runtime.selection import EngineSelector, Preferences
from ...service.orders import Target
from ...weights.moving import MovingWeights
from ...weights.resident import ResidentWeights
from ..config import DTYPES
from .hooks import cast_to, device_of, execution_device, group_of, innermost
from .host import turn_on
from .offloaded_weights import OffloadedWeights


def first_layers(network: Any) -> list[Any]:
    """Return some layers that show how a network is stored. A transformer's are the products of its first block."""
    first = getattr(network, "conv_in", None) or next(iter(DIFFUSERS_TRANSFORMER.find_blocks(network).values()))
    layers = [layer for layer in first.modules() if any(x is not None for x in layer._parameters.values())]
    return [layer for layer in layers if isinstance(layer, torch.nn.Linear)] or layers


def compute_dtype(network: Any, layer: Any) -> str:
    """Return what a network computes in. A quantised layer may not tell, and then another weight does."""
    stated = cast_to(layer) or (layer.compute_dtype if type(layer).__name__ == "GGUFLinear" else None)
    dtypes = (weight.dtype for owner in (layer, network) for weight in owner.parameters())
    return dtype_name(stated or next((x for x in dtypes if x.is_floating_point and x.itemsize > 1), None))


def compute_device(network: Any, layer: Any = None) -> torch.device:
    """Return where a network computes, which under offload is not where it lies. `layer` is of its `first_layers`."""
    layer = layer or first_layers(network)[0]
    device = torch.device(execution_device(network) or execution_device(layer) or device_of(network))
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


def require_own_forward(network: Any) -> None:
    table, name = innermost(network)
    if table.get(name) not in (None, _forward_on(network), types.MethodType(type(network).forward, network)):
        raise TRTBuilderError(
            f"Something else has replaced the forward of this {type(network).__name__}. Call accelerate() before it."
        )


class ForwardInterceptor(ModuleAttachment):
    """Subclasses turn the arguments of one kind of network into calls."""

    def __init__(self, network: Any, target: Target, preferences: Preferences) -> None:
        if earlier := ForwardInterceptor.of(network):
            earlier.leave()
        self._target, self._preferences = target, preferences
        self._accelerators: dict[Hashable, Accelerator] = {}
        self._fingerprint: Fingerprint | None = None
        self.in_pipeline = False
        """The pipeline says where images begin."""
        self.frozen: Hashable = None
        """One value for each image, in which nothing but diffusers' own code runs."""
        super().__init__(network)
        self._first_layers = first_layers(network)
        self.first_layer = self._first_layers[0]
        self.accelerator = self._accelerator_for(self.device, target.architecture.dtype, target.architecture)
        self.accelerator.load_ahead()
        table, name = innermost(network)
        table[name] = _forward_on(network)

    @property
    def device(self) -> torch.device:
        return compute_device(self.network, self.first_layer)

    def leave(self) -> None:
        super().leave()
        table, name = innermost(self.network)
        if table.get(name) == _forward_on(self.network):
            table[name] = types.MethodType(type(self.network).forward, self.network)
            if table is vars(self.network) and name == "forward":
                del table[name]

    def next_image(self) -> None:
        self._fingerprint = None
        self.accelerator.next_image()

    def follow(self, device: torch.device) -> None:
        """Keep up with `.to()` and with quantising. SDXL's pipelines change their VAE's dtype twice for each image."""
        dtype = compute_dtype(self.network, self.first_layer)
        if dtype in DTYPES and (wanted := self._accelerator_for(device, dtype)) is not self.accelerator:
            self.release(plans_too=False)
            self.accelerator = wanted
            self.next_image()

    def weights(self) -> Hashable:
        """Return the weights' fingerprint, as they were when the image began."""
        device, dtype = self.accelerator.network.device, getattr(torch, self.accelerator.network.dtype)
        if self._fingerprint is None and next(self.first_layer.parameters()).device == device:
            alike = [w for w in weights_of(self.network) if (w.dtype, w.device) == (dtype, device)]
            self._fingerprint = Fingerprint.of(alike)
        return self._fingerprint

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def own_forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.network).forward(self.network, *args, **kwargs)

    def architecture_at(self, dtype: str) -> Architecture:
        return replace(self._target.architecture, dtype=dtype)

    def _accelerator_for(self, device: torch.device, dtype: str, known: Architecture | None = None) -> Accelerator:
        # Group offloading hooks the network too, and moves each block, or each layer, as that is called.
        by_layer = group_of(self.first_layer) and self._target.architecture.family == DIFFUSERS_TRANSFORMER.name
        kind = OffloadedWeights if by_layer else MovingWeights if group_of(self.network) else ResidentWeights
        stored = (
            (type(x), x.dtype) for layer in self._first_layers for x in layer._parameters.values() if x is not None
        )
        if (key := (device, dtype, kind, *stored)) not in self._accelerators:
            target = replace(self._target, architecture=known or self.architecture_at(dtype), device=device)
            selector = EngineSelector(target, self._preferences)
            self._accelerators[key] = accelerator_for(
                bind_network(self.network, selector.target, kind(target.host, device)), selector
            )
        return self._accelerators[key]


def _forward_on(network: Any) -> Any:
    return types.MethodType(_with_signature_of(type(network).forward), network)


@functools.cache
def _with_signature_of(forward: Any) -> Any:
    """Return our forward with the network's signature, from which pipelines learn its arguments."""
    return functools.wraps(forward)(lambda network, *args, **kwargs: _forward(network, *args, **kwargs))


def _forward(network: Any, *args: Any, **kwargs: Any) -> Any:
    if (interceptor := ForwardInterceptor.of(network)) is None:
        return type(network).forward(network, *args, **kwargs)
    device = next((each.device for each in tensors_in([args, kwargs])), None)
    with turn_on(device or interceptor.accelerator.network.device):
        interceptor.follow(device or interceptor.accelerator.network.device)
        return interceptor.forward(*args, **kwargs)
