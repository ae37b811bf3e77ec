"""A second copy of a ControlNet or a VAE, whose weights stay on the card under dynamic VRAM.

ComfyUI cannot load these again as it can a checkpoint, so the copy is made from the model in memory.
"""

import copy
import weakref
from typing import Any

from torch import nn

from ...runtime.guards.patches import find_patch
from .resident import is_dynamic

# What ComfyUI's memory management notes on a model and on its layers.
_NOTES_START = ("_v", "_pin", "_prefetch", "comfy_cast", "comfy_force", "comfy_patched", "prev_comfy", "dynamic_")
_NOTES_END = ("_function", "_weight_memory", "_buffer_memory", "_lowvram", "_patch_counter", "_patches_uuid")

_twins: "weakref.WeakKeyDictionary[nn.Module, Any]" = weakref.WeakKeyDictionary()


def classic_clone(patcher: Any) -> Any:
    """A clone whose model can be bound, or else why there is none."""
    if not is_dynamic(patcher):
        return patcher.clone()
    if patcher.patches or patcher.object_patches or find_patch(patcher.model, "comfy"):
        return "Dynamic VRAM keeps its weights off the card, and a second copy would lack a patch."
    if patcher.model not in _twins or _settings(_twins[patcher.model].model) != _settings(patcher.model):
        _twins[patcher.model] = _twin(patcher)
    return _twins[patcher.model].clone()


def _twin(patcher: Any) -> Any:
    from comfy.model_patcher import ModelPatcher

    # Dynamic VRAM keeps the smallest weights on the card, and their originals aside.
    originals = {name: backup.weight for name, backup in patcher.backup.items()}

    def copied(layer: nn.Module, path: str) -> nn.Module:
        twin = type(layer).__new__(type(layer))
        for name, value in vars(layer).items():
            if not name.startswith(_NOTES_START) and not name.endswith(_NOTES_END) and name != "device":
                vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
        for name, weight in layer.named_parameters(recurse=False):
            dtype = getattr(layer, f"{name}_comfy_model_dtype", None) or weight.dtype
            values = originals.get(path + name, weight).data.to(patcher.offload_device, dtype, copy=True)
            twin._parameters[name] = nn.Parameter(values, requires_grad=False)
        for name, buffer in layer.named_buffers(recurse=False):
            twin._buffers[name] = buffer.to(patcher.offload_device, copy=True)
        for name, child in layer._modules.items():
            twin._modules[name] = None if child is None else copied(child, f"{path}{name}.")
        return twin

    return ModelPatcher(copied(patcher.model, ""), patcher.load_device, patcher.offload_device)


def _settings(model: nn.Module) -> list[Any]:
    """Seamless tiling, for one, changes these in place."""
    layers = [layer for _, layer in model.named_modules(remove_duplicate=False)]
    return [(type(x), [getattr(x, name, None) for name in getattr(x, "__constants__", ())]) for x in layers]
