"""Precision `int8` in diffusers. The originals wait in RAM, and copies take their place for the length of each call.

So between calls the network has its own layers, and LoRAs load and fuse as ever.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.int8_operators import group_for
from ...models.transformers import DIFFUSERS_TRANSFORMER
from ...models.unet.int8_layers import empty_like, rounded_layers
from ...runtime.guards.fingerprint import sample_of
from ...weights.formats import is_packed
from ...weights.formats.int8 import quantized, suits
from .classes import UNETS, base_of
from .hooks import device_of
from .lora import LoraLayers, is_patched, with_layers

_RAM = torch.device("cpu")


class Int8Copies:
    def __init__(self, network: Any, release: Callable[[], None]) -> None:
        """`release` frees all else that holds the copies."""
        with LoraLayers(network).bypassed(every=True):
            places = [path.rpartition(".") for path in layers_to_round(network)]
        self._places = [(network.get_submodule(parent)._modules, name) for parent, _, name in places]
        self._network, self._release = network, release
        self._copies: dict[nn.Module, nn.Module] = {}
        self._frozen: Hashable = None
        self.values: Hashable = None
        """Some of the originals', as of the last look."""

    @contextmanager
    def in_place(self, device: torch.device, frozen: Hashable) -> Iterator[None]:
        """Put the copies in the originals' place for a while. `frozen` is as in `UNetCall`."""
        outer = [table[name] for table, name in self._places]
        inner = (_inside_a_lora(table[name]) or (table, name) for table, name in self._places)
        slots = [(table, name, table[name]) for table, name in inner if _is_plain(table[name])]
        layers = [layer for _, _, layer in slots]
        if frozen is None or frozen != self._frozen or layers != list(self._copies):
            self._refresh(outer, layers, device)
        self._frozen = frozen
        with with_layers(slots, [self._copies[layer] for layer in layers]):
            yield

    def drop(self) -> None:
        if self._copies:
            self._copies.clear()
            self._release()

    def bring_back(self) -> None:
        """Bring the originals back to where the rest of the network lies."""
        self.drop()
        if (device := device_of(self._network)).type != "meta":
            _move((weight for table, name in self._places for weight in table[name].parameters()), device)

    def _refresh(self, outer: list[Any], layers: list[Any], device: torch.device) -> None:
        for layer in (layer for layer in outer if getattr(layer, "merged", False) and layer.disable_adapters):
            layer.unmerge()  # As it would do in its call, to the copy.
        values = sample_of([each for layer in layers for each in (layer.weight, layer.bias) if each is not None])
        if (values, layers) != (self.values, list(self._copies)):
            self.drop()
            for layer in layers:
                copy = self._copies[layer] = empty_like(layer)
                pair = quantized(layer.weight.detach().to(device), group_for(layer.in_features))
                copy.weight, copy.weight_scale = (nn.Parameter(each, requires_grad=False) for each in pair)
                _move([layer.weight], _RAM)
        for layer in (layer for layer in outer if layer not in self._copies):
            # A LoRA that acts, and a layer with a hook, compute on the card. One that is fused is unfused in RAM.
            fused = getattr(layer, "merged", False) and layer.base_layer in self._copies
            own = (x for x in layer.modules() if x not in self._copies)
            _move((weight for x in own for weight in x.parameters(recurse=False)), _RAM if fused else device)
        self.values = values


def layers_to_round(network: Any) -> dict[str, Any]:
    if base_of(network, UNETS):
        return rounded_layers(network)
    blocks = DIFFUSERS_TRANSFORMER.find_blocks(network).items()
    return {path: x for name, block in blocks for path, x in block.named_modules(prefix=name) if suits(x)}


def with_empty_copies(network: Any) -> AbstractContextManager[None]:
    """Meanwhile, a network without LoRAs has layers like those that it will compute with."""
    places = ((*path.rpartition("."), layer) for path, layer in layers_to_round(network).items() if _is_plain(layer))
    slots = [(network.get_submodule(parent)._modules, name, layer) for parent, _, name, layer in places]
    return with_layers(slots, [empty_like(layer) for _, _, layer in slots])


def _inside_a_lora(layer: nn.Module) -> tuple[dict[str, Any], str] | None:
    return (layer._modules, "base_layer") if "base_layer" in layer._modules else None


def _is_plain(layer: nn.Module) -> bool:
    """Tell whether a layer can have an INT8 copy. Any other keeps its weights, and runs as it is."""
    return type(layer) is nn.Linear and not (is_patched(layer) or is_packed(layer.weight))


def _move(weights: Iterable[Tensor], device: torch.device) -> None:
    for weight in (weight for weight in weights if weight.device != device and not weight.is_meta):
        with torch.inference_mode(weight.is_inference()):
            weight.data = weight.data.to(device)
