"""Patchers are clones of each other, which share a model."""

from typing import Any


def first_patcher(patcher: Any) -> Any:
    """Return the one that outlives the others. What holds the model is kept by it, so that both go at once."""
    while (parent := getattr(patcher, "parent", None)) is not None and vars(parent.model) is vars(patcher.model):
        patcher = parent
    return patcher
