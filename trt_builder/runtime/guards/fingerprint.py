"""Telling weights apart by their values, for hosts that do not say when they change."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...cuda.torch_api import largest_magnitudes
from ...weights.formats import is_packed

_SAMPLED = 4


@dataclass(frozen=True)
class Fingerprint:
    """Weights that were checked under one are not checked again when they come back, at other addresses."""

    value: int

    @classmethod
    def of(cls, weights: list[Tensor]) -> "Fingerprint":
        """Take the largest magnitude in each weight, which no layout changes. This waits for the card."""
        plain = _plain(weights)
        with torch.no_grad():
            return cls(hash(largest_magnitudes(plain).float().cpu().numpy().tobytes()) if plain else 0)


def sample_of(weights: Iterable[Tensor]) -> tuple[float, ...]:
    """Return a few values of each weight, which show what was merged into it, wherever it lies."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for row in (weight.detach().flatten() for weight in _plain(weights)):
        by_device.setdefault(row.device, []).append(row[:: len(row) // _SAMPLED + 1])
    return tuple(sorted(value for rows in by_device.values() for value in torch.cat(rows).nan_to_num().tolist()))


def layers_of(network: nn.Module) -> list[nn.Module]:
    """List a network's layers several times faster than `modules()`. A shared layer is listed at each place."""
    layers = [network]
    for layer in layers:
        if children := layer._modules:
            layers += [child for child in children.values() if child is not None]
    return layers


def weights_of(network: nn.Module) -> list[Tensor]:
    return [weight for layer in layers_of(network) for weight in layer._parameters.values() if weight is not None]


def _plain(weights: Iterable[Tensor]) -> list[Tensor]:
    """Leave out tensor subclasses, which may implement no operator but their own layer's."""
    return [weight for weight in weights if not is_packed(weight)]
