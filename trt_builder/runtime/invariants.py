"""Work that depends on the prompt and the weights alone, and so is not repeated at each step."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..weights.layout import ALIGNMENT

_Values = dict[Hashable, tuple[Callable[[], Tensor], Tensor]]


class StepInvariantCache:
    """Tensors at fixed addresses, each with the function that fills it."""

    def __init__(self, prompt: Tensor | None) -> None:
        self.prompt = prompt
        self._of_prompt: _Values = {}
        self._of_weights: _Values = {}

    def get(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """A value that depends on the prompt and the weights."""
        return _get(self._of_prompt, key, compute)

    def from_weights(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        return _get(self._of_weights, key, compute)

    @property
    def counts(self) -> tuple[int, int]:
        """Of the values from the weights, and of those from the prompt."""
        return len(self._of_weights), len(self._of_prompt)

    def refresh(self) -> None:
        _refresh(self._of_prompt)

    def refresh_weights(self) -> None:
        _refresh(self._of_weights)


def _get(values: _Values, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
    if key not in values:
        values[key] = compute, compute()
    return values[key][1]


def _refresh(values: _Values) -> None:
    for compute, value in values.values():
        value.copy_(compute())


class TimeProjection:
    """Every block's projection of the time embedding, in one product."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        self._orders: dict[int, tuple[Tensor, list[int]]] = {}

    def __call__(self, embedding: Tensor, invariants: StepInvariantCache) -> dict[Any, Tensor]:
        layers, batch = self._layers, len(embedding)
        weight = invariants.from_weights("time weight", lambda: torch.cat([layer.weight for layer in layers]))
        bias = invariants.from_weights("time bias", lambda: torch.cat([layer.bias for layer in layers]))
        if batch not in self._orders:
            self._orders[batch] = self._order(batch, embedding.device)
        order, lengths = self._orders[batch]
        pieces = F.linear(F.silu(embedding), weight, bias).flatten().index_select(0, order).split(lengths)
        return {
            layer: piece[: batch * layer.out_features].view(batch, -1)
            for layer, piece in zip(layers, pieces, strict=True)
        }

    def _order(self, batch: int, device: torch.device) -> tuple[Tensor, list[int]]:
        """Indices that gather each layer's columns into one contiguous, aligned piece."""
        widths = [layer.out_features for layer in self._layers]
        columns = torch.arange(batch * sum(widths), device=device).view(batch, -1).split(widths, dim=1)
        pieces = [F.pad(column.flatten(), (0, -column.numel() % ALIGNMENT)) for column in columns]
        return torch.cat(pieces), [len(piece) for piece in pieces]
