"""A network's configuration in the form that identifies its architecture."""

import inspect
import json
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from ..core.errors import UnsupportedModel
from ..core.records import dtype_name

DTYPES = ("float16", "bfloat16", "float32")
"""The types of weight that plans can read."""
LABELS = {768: "SD 1", 1024: "SD 2", 1280: "SDXL refiner", 2048: "SDXL"}
"""By the width of the prompt."""


def require_plain_weights(network: Any, remedy: str) -> None:
    if unusual := {dtype_name(weight.dtype) for weight in network.parameters()} - set(DTYPES):
        raise UnsupportedModel(f"This model has {min(unusual)} weights, which engines cannot read. {remedy}")


def plain_config(config: Mapping[str, Any], network_class: Any, irrelevant: Collection[str]) -> dict[str, Any]:
    """Return the constructor's arguments as JSON, without defaults, so that a host that adds one keeps its engines."""
    parameters = inspect.signature(network_class.__init__).parameters
    return {
        name: _plain(value)
        for name, value in config.items()
        if name in parameters and name not in irrelevant and _plain(value) != _plain(parameters[name].default)
    }


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def network_class(found: Any, name: str) -> Any:
    """Return what a stored configuration names, if that is a network. Nothing else is ever called."""
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise UnsupportedModel(f"The host has no network {name}. Delete the engine.")
    return found
