"""Precision `int8` for a transformer in 16 bits: a MODEL like that of its INT8 file, which takes its place."""

import copy
import weakref
from typing import Any

import torch

from ...backends.triton_library import check_precision_for
from ...core.errors import UnsupportedModel
from ...weights.formats import INT8, formats_in
from . import obstacles
from .describe import describe
from .dynamic_weights import is_dynamic
from .quantizing import int8_state_dict

_SAMPLED = 4
# By the original model, so that a change of LoRAs rounds nothing again.
_copies: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def at_precision(patcher: Any, precision: str) -> Any:
    """The model itself, unless its weights must be rounded first."""
    from comfy import ops

    if precision != INT8.precision:
        return patcher
    architecture = describe(patcher)
    check_precision_for(architecture, precision, patcher.load_device)
    if INT8 in (formats := formats_in(architecture)):
        return patcher
    if formats or patcher.model.model_config.custom_operations:
        raise UnsupportedModel(
            f"{architecture.label} is quantised already, and the errors would add up. Set precision to 'default'."
        )
    if INT8.names[0] not in getattr(ops, "QUANT_ALGOS", ()):
        raise UnsupportedModel("This ComfyUI has no INT8 layers. Update it, or set precision to 'default'.")
    if _may_hold_layers(patcher):
        raise UnsupportedModel("An earlier node may call the 16-bit layers. For INT8, put the loader before that node.")
    rounded, sample = _copies.get(patcher.model, (None, None))
    if sample != _sample(patcher):
        forget(patcher)
        rounded = _rounded(patcher, architecture.dtype)
        _copies[patcher.model] = rounded, _sample(patcher)
    clone = patcher.clone(model_override=rounded.get_clone_model_override())
    clone.size, clone.parent, clone.clone_base_uuid = rounded.model_size(), rounded, rounded.clone_base_uuid
    clone.hook_backup, clone.force_cast_weights = rounded.hook_backup, False  # Else the host widens each weight.
    clone.cached_patcher_init = _rounded, (patcher, architecture.dtype)
    return clone


def forget(patcher: Any) -> None:
    """The copy's RAM is freed once no MODEL uses it."""
    _copies.pop(patcher.model, None)


def _sample(patcher: Any) -> list[list[float]]:
    """A few values of each weight, which show what a node has merged into it in place."""
    rows = (weight.flatten() for weight in patcher.model.diffusion_model.state_dict().values())
    return [row[:: len(row) // _SAMPLED + 1].tolist() for row in rows]


def _may_hold_layers(patcher: Any) -> bool:
    options = patcher.model_options["transformer_options"]
    around = {"transformer_options": {"wrappers": patcher.wrappers, "callbacks": patcher.callbacks}}
    inside = any(patcher.injections.values()) or options.get("patches_replace") or options.get("wrappers")
    return bool(inside) or obstacles.has_foreign_wrappers(patcher, patcher.model_options | around)


def _rounded(patcher: Any, dtype: str, disable_dynamic: bool = False) -> Any:
    from comfy import model_management, model_patcher

    model_management.unload_model_and_clones(patcher, False)  # This takes its LoRAs out, and it off the card.
    original, config = patcher.model, object.__new__(type(patcher.model.model_config))  # It defeats copy.copy.
    vars(config).update(copy.deepcopy(vars(original.model_config)), quant_config={"mixed_ops": True})
    config.set_inference_dtype(getattr(torch, dtype), getattr(torch, dtype))
    weights, dynamic = int8_state_dict(original.diffusion_model), is_dynamic(patcher) and not disable_dynamic
    model = config.get_model(weights, "")
    model.model_type, model.model_sampling = original.model_type, copy.deepcopy(original.model_sampling)
    make = model_patcher.ModelPatcherDynamic if dynamic else model_patcher.ModelPatcher
    rounded = make(model, patcher.load_device, patcher.offload_device)
    model.diffusion_model.load_state_dict(weights, assign=dynamic)
    return rounded
