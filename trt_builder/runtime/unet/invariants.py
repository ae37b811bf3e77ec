"""Work that depends on the prompt and the weights alone, and so is not repeated at each step."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...weights.layout import ALIGNMENT

_Values = dict[Hashable, tuple[Callable[[], Tensor], Tensor]]


class StepInvariantCache:
    """Tensors at fixed addresses, each with the function that fills it. Without a prompt, it keeps nothing."""

    def __init__(self, prompt: Tensor | None = None, time_layers: Sequence[Any] = ()) -> None:
        self._prompt, self._time_layers = prompt, time_layers
        self.of_prompt: _Values = {}
        self.of_weights: _Values = {}
        self._orders: dict[int, tuple[Tensor, list[int]]] = {}
        self._time: tuple[Tensor, dict[Any, Tensor]] | None = None

    def from_prompt(self, layer: Any, prompt: Tensor) -> Tensor:
        return _get(self.of_prompt, layer, lambda: layer(prompt)) if prompt is self._prompt else layer(prompt)

    def from_weights(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        return compute() if self._prompt is None else _get(self.of_weights, key, compute)

    def from_time(self, layer: Any, embedding: Tensor) -> Tensor:
        """Return a block's projection of the time embedding. Those of all blocks are one product."""
        if self._prompt is None:
            return layer(F.silu(embedding))
        if self._time is None or self._time[0] is not embedding:
            self._time = embedding, self._project(embedding)
        return self._time[1][layer]

    def end_step(self) -> None:
        self._time = None

    def _project(self, embedding: Tensor) -> dict[Any, Tensor]:
        layers, batch = self._time_layers, len(embedding)
        weight = self.from_weights("time weight", lambda: torch.cat([layer.weight for layer in layers]))
        bias = self.from_weights("time bias", lambda: torch.cat([layer.bias for layer in layers]))
        if batch not in self._orders:
            self._orders[batch] = self._order(batch, embedding.device)
        order, lengths = self._orders[batch]
        pieces = F.linear(F.silu(embedding), weight, bias).flatten().index_select(0, order).split(lengths)
        return {
            layer: piece[: batch * layer.out_features].view(batch, -1)
            for layer, piece in zip(layers, pieces, strict=True)
        }

    def _order(self, batch: int, device: torch.device) -> tuple[Tensor, list[int]]:
        """Return indices that gather each layer's columns into one contiguous, aligned piece."""
        widths = [layer.out_features for layer in self._time_layers]
        columns = torch.arange(batch * sum(widths), device=device).view(batch, -1).split(widths, dim=1)
        pieces = [F.pad(column.flatten(), (0, -column.numel() % ALIGNMENT)) for column in columns]
        return torch.cat(pieces), [len(piece) for piece in pieces]


def refresh(values: _Values) -> None:
    for compute, value in values.values():
        value.copy_(compute())


def _get(values: _Values, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
    if key not in values:
        values[key] = compute, compute()
    return values[key][1]
