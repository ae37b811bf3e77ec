"""A model whose weights stay on the card. Dynamic VRAM moves them at each use, so that no plan could be bound."""

import weakref
from typing import Any

import torch

from ...core.errors import summary
from ...models.unet.ldm_unet import LDM_UNET
from ...runtime.guards.patches import find_patch, patch_on

_SAMPLE = 16

# For each dynamic model, the classic patcher of its second copy.
_copies: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def resident_clone(patcher: Any) -> tuple[Any, str | None]:
    """A clone with a classic patcher, or else a plain clone and the reason."""
    if not is_dynamic(patcher):
        return patcher.clone(), None
    try:
        problem = _patch_that_would_be_lost(patcher) or _load_again(patcher) or _layer_difference(patcher)
    except Exception as error:  # The loader that made this model may be anyone's.
        problem = f"it could not be loaded a second time ({summary(error)})"
    if problem:
        remedy = "Start ComfyUI with --disable-dynamic-vram to use engines with it."
        return patcher.clone(), f"Dynamic VRAM keeps this model's weights off the card, and {problem}. {remedy}"
    base = _copies[patcher.model]
    clone = patcher.clone(disable_dynamic=True, model_override=base.get_clone_model_override())
    # When a clone is collected, ComfyUI unloads through its parent, which must therefore own the same network.
    clone.parent, clone.hook_backup = base, base.hook_backup
    return clone, None


def is_dynamic(patcher: Any) -> bool:
    return hasattr(patcher, "is_dynamic") and patcher.is_dynamic()


def _patch_that_would_be_lost(patcher: Any) -> str | None:
    own = patch_on(patcher.model, "comfy")
    if patch := f"the model {own}" if own else find_patch(patcher.model.diffusion_model, "comfy"):
        return f"a second copy would lack a patch ({patch})"
    if any(key.startswith("diffusion_model") for key in patcher.object_patches):
        return "a node has replaced a part of its network"
    return None


def _load_again(patcher: Any) -> str | None:
    """Make the second copy, once for each model, or say how it differs."""
    if patcher.model not in _copies:
        root = patcher
        while root.parent is not None and root.parent.model is patcher.model:
            root = root.parent
        base = root.clone(disable_dynamic=True)
        base.parent, base.hook_backup = None, {}
        if difference := _weight_difference(patcher, base):
            return difference
        _copies[patcher.model] = base
    return None


def _layer_difference(patcher: Any) -> str | None:
    source, copy = patcher.model.diffusion_model, _copies[patcher.model].model.diffusion_model
    ours, theirs = (
        {path: (_class_name(layer), LDM_UNET.settings_of(layer)) for path, layer in network.named_modules()}
        for network in (source, copy)
    )
    changed = next((path for path in ours | theirs if ours.get(path) != theirs.get(path)), None)
    return None if changed is None else f"{changed} was changed after the checkpoint was loaded"


def _class_name(layer: Any) -> tuple[str, str]:
    """ComfyUI makes the classes of quantised layers anew for each model."""
    return type(layer).__module__, type(layer).__qualname__


def _weight_difference(patcher: Any, base: Any) -> str | None:
    """Spot-check each weight, in case the file or the loaded model has changed since the first load."""
    copies = dict(base.model.named_parameters())
    for name, weight in patcher.model.named_parameters():
        original = patcher.backup[name].weight if name in patcher.backup else weight
        copy = copies.get(name)
        if copy is None or not _start_alike(original, copy):
            return f"{name} differs from the checkpoint on disk"
    return None


def _start_alike(original: torch.Tensor, copy: torch.Tensor) -> bool:
    first, second = (getattr(weight, "_qdata", weight).detach() for weight in (original, copy))
    samples = (
        torch.atleast_1d(each)[:_SAMPLE].reshape(-1)[:_SAMPLE].to("cpu", second.dtype) for each in (first, second)
    )
    return torch.equal(*(sample.float().nan_to_num() for sample in samples))
