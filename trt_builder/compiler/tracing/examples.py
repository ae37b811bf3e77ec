"""Narrowing the example of a call to what a trace has read of it."""

import functools
import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...graph.call_outs import OBJECT
from ...graph.signature import Leaves, filled, from_json, join
from ...runtime.block.call import leaves_of
from ...store.manifest import Example, Returned


def narrowed(example: Example, options: Collection[str], block: nn.Module, packages: tuple[str, ...]) -> Example:
    """Return the example that the same call would give with only these of its options, as the host would take it."""
    objects = functools.cache(lambda number: object())

    def rebuilt(signature: str, sizes: Sequence[int]) -> Any:
        empty = functools.partial(torch.empty, device="meta")
        tensors, numbers = filled(from_json(signature), sizes, lambda shape, dtype: empty(shape, dtype=dtype))
        return join(from_json(signature), tensors, numbers, objects)

    args, kwargs = rebuilt(example.arguments, example.sizes)
    leaves = leaves_of(block, args, kwargs, options, packages)
    arguments, results = json.dumps(leaves.split((args, kwargs))), []
    for result in example.results:
        kind, _, name = (target := result.target).partition(" ")
        if kind == OBJECT:
            if objects(int(name)) not in leaves.objects:
                continue
            target = f"{OBJECT} {leaves.objects.index(objects(int(name)))}"
        own = Leaves(packages, leaves.objects)
        results.append(Returned(target, json.dumps(own.split(rebuilt(result.signature, result.sizes))), own.sizes))
    facts = {"sizes": leaves.sizes, "results": tuple(results), "options": tuple(sorted(options))}
    return replace(example, arguments=arguments, **facts)  # type: ignore[arg-type]
