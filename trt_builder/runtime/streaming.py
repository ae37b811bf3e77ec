"""Blocks of which the host has offloaded a small share. It offloads the smallest layers first, and so touches most."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from ..core.host import Host
from ..weights.layout import is_aligned, wanted_layout

# PyTorch fetches one layer while it computes another. A plan waits for all of its layers, so they must be few.
_MAX_SHARE = 0.25


def is_worth_streaming(offloaded: Iterable[nn.Module], layers: Iterable[nn.Module]) -> bool:
    def size(some: Iterable[nn.Module]) -> int:
        return sum(weight.numel() for layer in some for weight in layer.parameters(recurse=False))

    return size(offloaded) <= _MAX_SHARE * size(layers)


@contextmanager
def on_the_card(layers: Iterable[nn.Module], host: Host, like: Tensor) -> Iterator[None]:
    """For this long, `layers` are plain ones, with the weights that the host would compute with."""
    assert host.fetch is not None
    before = []
    try:
        for layer in layers:
            weights, settings = host.fetch(layer, like)
            before.append((vars(layer), dict(vars(layer))))
            vars(layer).update(settings, _parameters={name: _laid_out(weight) for name, weight in weights.items()})
        yield
    finally:
        for state, saved in before:
            state.clear()
            state.update(saved)


def _laid_out(weight: Tensor | None) -> Tensor | None:
    if weight is None:
        return None
    layout = wanted_layout(weight)
    return weight.contiguous(memory_format=layout) if is_aligned(weight) else weight.clone(memory_format=layout)
