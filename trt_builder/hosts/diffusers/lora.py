"""PEFT's LoRA layers. For the length of a call, plain layers take their place.

The card waits while hundreds of them are merged, so their tables are read directly: a module's attributes are slow.
"""

import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...cuda.torch_api import copy_each
from ...models.layers import stand_in

Slot = tuple[dict[str, Any], str, Any]

_EXTRAS = "lora_variant", "use_dora", "lora_bias"  # Older PEFTs lack some.


class LoraLayers:
    def __init__(self, network: Any) -> None:
        self._network = network
        self._adapters: list[Any] = []
        self._slots: list[Slot] = []
        self._merged: dict[Any, Any] = {}
        self._merged_slots: list[Slot] = []
        self._merged_for: Hashable = None

    @property
    def holds_copies(self) -> bool:
        return bool(self._merged)

    @contextmanager
    def bypassed(self, every: bool = False) -> Iterator[bool]:
        """Put the inner layers in place of LoRAs that are fused or off. Gives whether any LoRA still acts."""
        slots = self._find()
        idle = [slot for slot in slots if every or _is_idle(slot[2])]
        with with_layers(idle, [_base_of(layer) for _, _, layer in idle]):
            yield len(idle) < len(slots)

    @contextmanager
    def merged(self, scale: float, device: torch.device, frozen: Hashable) -> Iterator[bool]:
        """Do as `bypassed`, and put merged copies in place of the other LoRAs if the card has room.

        `frozen` is as in `UNetCall`.
        """
        with self.bypassed():
            acting = self._find()
            if frozen is None or (frozen, scale) != self._merged_for:
                slots = [slot for slot in acting if _can_be_merged(slot[2], device)]
                self._merged_slots = slots if self._make_room([layer for _, _, layer in slots], device) else []
                self._merge(scale)
            self._merged_for = frozen, scale
            with with_layers(self._merged_slots, list(self._merged.values())):
                yield len(self._merged_slots) < len(acting)

    def drop(self) -> None:
        self._merged, self._merged_for = {}, None

    def _make_room(self, layers: list[Any], device: torch.device) -> bool:
        """Allocate the copies, if that leaves half of the free memory for the image."""
        if layers == list(self._merged) and all(_is_copy_of(copy, _base_of(x)) for x, copy in self._merged.items()):
            return True
        self.drop()
        if device.type == "cuda" and 2 * sum(x.base_layer.weight.nbytes for x in layers) > _free_bytes(device):
            return False
        for layer in layers:
            copy: Any = stand_in(layer.base_layer)
            copy._parameters = copy._parameters | {"weight": nn.Parameter(torch.empty_like(copy.weight), False)}
            self._merged[layer] = copy
        return True

    @torch.inference_mode()
    def _merge(self, scale: float) -> None:
        weights = list(map(_weight_of, self._merged.values()))
        copy_each(weights, [_weight_of(_base_of(layer)) for layer in self._merged])
        for layer, weight in zip(self._merged, weights, strict=True):
            ups, downs = layer._modules["lora_B"]._modules, layer._modules["lora_A"]._modules
            for name in layer.active_adapters:
                if name in downs:
                    _add(weight, _weight_of(ups[name]), _weight_of(downs[name]), scale * layer.scaling[name])

    def _find(self) -> list[Slot]:
        """Return the LoRA layers, searched anew when an adapter comes or goes. One that is missed counts as a patch."""
        adapters = list(vars(self._network).get("peft_config", {}).values())
        if list(map(id, adapters)) != list(map(id, self._adapters)):
            peft = sys.modules.get("peft.tuners.lora.layer")
            kinds = (peft.Linear, peft.Conv2d) if peft else ()
            tables = [parent._modules for parent in self._network.modules()]
            self._slots = [(table, name, x) for table in tables for name, x in table.items() if type(x) in kinds]
            self._adapters = adapters
        return [slot for slot in self._slots if slot[0].get(slot[1]) is slot[2]]


@contextmanager
def with_layers(slots: list[Slot], layers: list[Any]) -> Iterator[None]:
    try:
        for (table, name, _), layer in zip(slots, layers, strict=True):
            table[name] = layer
        yield
    finally:
        for table, name, layer in slots:
            table[name] = layer


def is_patched(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))


def _base_of(layer: Any) -> Any:
    return layer._modules["base_layer"]


def _weight_of(layer: Any) -> Any:
    """Return a layer's weight. One that is parametrised is in no table."""
    weight = layer._parameters.get("weight")
    return layer.weight if weight is None else weight


def _add(weight: Tensor, up: Tensor, down: Tensor, strength: float) -> None:
    if not weight.dtype == up.dtype == down.dtype:
        up, down = up.to(weight.dtype), down.to(weight.dtype)
    if weight.ndim == 2:
        weight.addmm_(up, down, alpha=strength)
    else:
        weight.add_((up.flatten(1) @ down.flatten(1)).view(weight.shape), alpha=strength)


def _is_idle(layer: Any) -> bool:
    """Tell whether a LoRA layer adds nothing. One that is both fused and off unfuses itself at its next call."""
    return not is_patched(layer) and bool(layer.merged_adapters) != bool(layer._disable_adapters)


def _can_be_merged(layer: Any, device: torch.device) -> bool:
    """Tell whether a LoRA layer only adds two products to a plain layer. DoRA, for one, does more."""
    base, state = _base_of(layer), vars(layer)
    if state["merged_adapters"] or is_patched(layer) or is_patched(base) or _drops_out(layer):
        return False
    if any(value for name in _EXTRAS for value in state.get(name, {}).values()):
        return False
    weight = _weight_of(base) if type(base) in (nn.Linear, nn.Conv2d) else None  # Others may compute it, or have none.
    return type(weight) is nn.Parameter and weight.device == device


def _drops_out(layer: Any) -> bool:
    return any(each.training and getattr(each, "p", 0) for each in layer._modules["lora_dropout"]._modules.values())


def _is_copy_of(copy: Any, layer: Any) -> bool:
    ours, theirs = copy._parameters, layer._parameters
    return ours["bias"] is theirs["bias"] and ours["weight"].dtype == theirs["weight"].dtype


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
