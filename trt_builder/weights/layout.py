"""Laying the host's weights out as plans read them, and putting them back. Their values never change."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..cuda.torch_api import is_sole_owner

ALIGNMENT = 256
"""TensorRT asks this of every address."""
_HOOK = "trt_builder"


class Layout:
    def __init__(self) -> None:
        self._turned: set[nn.Module] = set()
        self._turned_back: set[int] = set()

    def arrange(self, layers: Iterable[nn.Module]) -> None:
        changes = []
        for layer, weight in _weights(layers):
            if not is_bindable(weight):
                changes.append((weight, wanted_layout(weight)))
                self._turned.add(layer)
                layer._state_dict_hooks[_HOOK] = functools.partial(_for_saving, self._turned_back)  # type: ignore[index]
        _lay_out(changes)

    def take_turned_back(self) -> list[nn.Module]:
        """Return the layers that a state dict has put back in the host's layout since the last such call."""
        layers = [layer for layer in self._turned if id(layer) in self._turned_back] if self._turned_back else []
        self._turned_back.clear()
        return layers

    @property
    def is_restored(self) -> bool:
        return not self._turned

    def restore(self) -> None:
        """Restore the weights' layout. PyTorch picks its kernels by that, so only this gives the former results."""
        _turn_back(self._turned)
        for layer in self._turned:
            if all(weight.is_contiguous() for _, weight in _weights([layer])):
                layer._state_dict_hooks.pop(_HOOK, None)  # type: ignore[call-overload]
        self._turned.clear()


def packed_size(weights: Sequence[Tensor]) -> int:
    return sum(map(_aligned_size, weights))


def packed_like(weights: Sequence[Tensor], memory: Tensor) -> list[Tensor]:
    """Return tensors like the weights, side by side in some bytes."""
    starts = itertools.accumulate(map(_aligned_size, weights), initial=0)
    return [memory[at : at + w.nbytes].view(w.dtype).view(w.shape) for at, w in zip(starts, weights, strict=False)]


def _aligned_size(weight: Tensor) -> int:
    return weight.nbytes + -weight.nbytes % ALIGNMENT


def wanted_layout(weight: Tensor) -> torch.memory_format:
    return torch.channels_last if weight.ndim == 4 else torch.contiguous_format


def is_aligned(tensor: Tensor) -> bool:
    return not tensor.is_cuda or tensor.data_ptr() % ALIGNMENT == 0


def is_bindable(weight: Tensor) -> bool:
    return weight.is_contiguous(memory_format=wanted_layout(weight)) and is_aligned(weight)


def bindable(weight: Tensor) -> Tensor:
    return weight if is_bindable(weight) else weight.clone(memory_format=wanted_layout(weight))


def _weights(layers: Iterable[nn.Module]) -> list[tuple[nn.Module, Tensor]]:
    return [(layer, w) for layer in layers for w in layer._parameters.values() if type(w) is nn.Parameter]


def _turn_back(layers: Iterable[nn.Module]) -> None:
    turned = [weight for _, weight in _weights(layers) if not weight.is_contiguous()]
    # The host has registered pinned memory with the driver, so it must stay where it is.
    movable = [weight for weight in turned if not (torch.cuda.is_initialized() and weight.is_pinned())]
    _lay_out([(weight, torch.contiguous_format) for weight in movable])


def _for_saving(turned_back: set[int], layer: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Give a state dict the layer's weights in the host's layout, since safetensors saves no other.

    They are turned back in place: copies would take VRAM at each of a host's many state dicts, and lose writes.
    """
    turned = {prefix + name: w for name, w in layer._parameters.items() if w is not None and not w.is_contiguous()}
    # Its own entries share the weights' memory, which would make those move.
    detached = [
        key for key, weight in turned.items() if type(weight) is nn.Parameter and type(state.get(key)) is Tensor
    ]
    state.update(dict.fromkeys(detached))
    _turn_back([layer])
    state.update({key: turned[key].detach().contiguous() for key in detached})
    turned_back.add(id(layer))


def _lay_out(changes: list[tuple[Tensor, torch.memory_format]]) -> None:
    # The largest goes first, so that the allocator can give its memory to each of the others.
    for weight, layout in sorted(changes, key=lambda change: -change[0].nbytes):
        with torch.inference_mode(weight.is_inference()), torch.no_grad():
            # Moving each weight would leave gaps between the others, some 350 MB of them for SD 1.5.
            stay = is_aligned(weight) and is_sole_owner(weight)
            turned = weight.data.clone(memory_format=layout)
            weight.data = weight.data.as_strided(turned.shape, turned.stride()).copy_(turned) if stay else turned
            del turned
