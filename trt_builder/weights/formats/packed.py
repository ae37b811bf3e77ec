"""Weights that only another library can read. Plans take each of their tensors as a row of bytes."""

import json
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from .plain import Format, Settings, Shape


class Packed(Format, ABC):
    dtypes = ("uint8",)
    exports = False

    def __init__(self, name: str) -> None:
        self.precision = name

    @abstractmethod
    def recipe_of(self, weight: Any) -> Any:
        """Return what it takes to read the bytes, as plain data. None for a weight of another format."""

    def settings_of(self, layer: Any, own: dict[str, Tensor]) -> Settings:
        if (recipe := self.recipe_of(layer.weight)) is None:
            return {}
        shapes = {name: tuple(tensor.shape) for name, tensor in own.items() if name != "bias"}
        return {"format": self.precision, "recipe": json.dumps(recipe), "shapes": json.dumps(shapes, sort_keys=True)}

    def shapes(self, settings: Settings) -> dict[str, Shape]:
        return {name: tuple(shape) for name, shape in json.loads(settings["shapes"]).items()}


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
