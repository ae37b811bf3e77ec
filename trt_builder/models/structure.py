"""A network's blocks as data: their classes, settings and shapes. A build makes them from that, with no constructor."""

import functools
import importlib
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..core.errors import UnsupportedModel
from ..core.records import to_json
from ..graph.signature import Leaves, as_tuples, join
from ..store.vocabulary import is_layer_class
from .family import Family
from .replica import is_linear
from .settings import is_setting

Structure = list[dict[str, Any]]
"""Each distinct block as a tree of `layers`, with the paths of the `blocks` that are like it."""
_OF_WEIGHTS = "weight", "bias", "dtype", "in_features", "out_features"
_LINEAR = "torch.nn.modules.linear:Linear"


def structure_of(blocks: Mapping[str, nn.Module], family: Family, packages: tuple[str, ...]) -> Structure:
    """Describe blocks by their paths. A setting that is no data is left out, so a layer that reads it is a call-out."""

    def described(layer: nn.Module) -> dict[str, Any]:
        wanted = {*family.constants_of(layer), *getattr(layer, "__constants__", ()), *_OF_WEIGHTS}
        settings: dict[str, Any] = {}
        for name, value in vars(layer).items():
            if name in wanted or is_setting(layer, name):
                leaves = Leaves(packages, model=type(layer).__module__)
                signature = leaves.split(value)
                settings |= {} if leaves.tensors or leaves.objects else {name: [signature, leaves.numbers]}
        tensors = (*layer._parameters.items(), *layer._buffers.items())
        return {
            "class": _class_name(layer),
            "settings": settings,
            "weights": {name: None if weight is None else list(weight.shape) for name, weight in tensors},
            "layers": [[name, None if inner is None else described(inner)] for name, inner in layer._modules.items()],
        }

    entries: dict[str, list[str]] = {}
    for path, block in blocks.items():
        entries.setdefault(to_json(described(block)), []).append(path)
    return [{"layers": json.loads(tree), "blocks": paths} for tree, paths in entries.items()]


def network_from(structure: Structure) -> nn.Module:
    """Return a network that only holds those blocks, at their paths, with weights on the meta device."""
    network: Any = nn.ModuleDict()
    for entry in structure:
        for path in entry["blocks"]:
            *parents, name = path.split(".")
            holder: Any = functools.reduce(lambda x, key: x._modules.setdefault(key, nn.ModuleDict()), parents, network)
            holder._modules[name] = _layer_from(entry["layers"])
    return network


def _class_name(layer: nn.Module) -> str:
    """Return "module:name" for the layer's class or its namesake among the bases, or else only ":name"."""
    bases = (kind for kind in type(layer).__mro__ if kind.__name__ == type(layer).__name__)
    names = (f"{kind.__module__}:{kind.__qualname__}" for kind in bases)
    return _LINEAR if is_linear(layer) else next(filter(is_layer_class, names), f":{type(layer).__name__}")


def _layer_from(tree: dict[str, Any]) -> nn.Module:
    module, _, name = tree["class"].partition(":")
    kind: Any = importlib.import_module(module) if module else type(name, (nn.Module,), {})
    for each in name.split(".") if module else ():
        kind = getattr(kind, each, None)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise UnsupportedModel(f"The host has no layer {tree['class']}. Delete the engine.")
    layer = kind.__new__(kind)
    nn.Module.__init__(layer)
    for key, (signature, numbers) in tree["settings"].items():
        vars(layer)[key] = join(as_tuples(signature), (), numbers, list[Any]().__getitem__)
    for key, shape in tree["weights"].items():
        layer._parameters[key] = None if shape is None else nn.Parameter(torch.empty(shape, device="meta"))
    layer._modules.update({key: inner and _layer_from(inner) for key, inner in tree["layers"]})
    return layer
