"""Precision `int8` for a model in 16 bits: a MODEL like that of its INT8 file, which takes its place."""

import copy
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ....backends.triton_library import check_precision
from ....core.errors import UnsupportedModel
from ....core.host import Architecture
from ....core.overrides import replaced
from ....runtime.guards.fingerprint import sample_of
from ....weights.formats import INT8, formats_in, is_packed
from ..adapters import obstacles
from ..private_api import INT8_COPIES, require
from .quantizing import int8_state_dict

# By the original model, so that a change of LoRAs rounds nothing again.
_copies: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def at_precision(patcher: Any, architecture: Architecture, precision: str) -> Any:
    """Return the model itself, unless its weights must be rounded first."""
    if precision != INT8.precision:
        return patcher
    check_precision(precision, patcher.load_device, architecture.dtype)
    if INT8 in (formats := formats_in(architecture)):
        return patcher
    if formats or patcher.model.model_config.custom_operations:
        raise UnsupportedModel(
            f"{architecture.label} is quantised already, and the errors would add up. Set precision to 'default'."
        )
    require(INT8_COPIES)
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
    """Forget a model's INT8 copy, whose RAM is freed once no MODEL uses it."""
    _copies.pop(patcher.model, None)


@contextmanager
def widened_for(controls: Iterable[Any]) -> Iterator[None]:
    """Lend Control-LoRAs the UNet's weights in 16 bits. They would take INT8's bytes for numbers."""

    def pre_run(theirs: Callable[..., None], model: Any, *args: Any) -> None:
        network, tensors = model.diffusion_model, model.diffusion_model.state_dict()
        for name, weight in network.named_parameters():
            if is_packed(weight):
                tensors[name] = weight.cpu().dequantize()
        with replaced(network, state_dict=lambda: tensors):
            theirs(model, *args)

    borrowing = getattr(sys.modules.get("comfy.controlnet"), "ControlLora", ())
    with ExitStack() as stack:
        for control in {each for each in controls if isinstance(each, borrowing)}:
            stack.enter_context(replaced(control, pre_run=functools.partial(pre_run, control.pre_run)))
        yield


def _sample(patcher: Any) -> Hashable:
    return sample_of(patcher.model.diffusion_model.state_dict().values())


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
    weights, dynamic = int8_state_dict(original.diffusion_model), patcher.is_dynamic() and not disable_dynamic
    model = config.get_model(weights, "")
    model.model_type, model.model_sampling = original.model_type, copy.deepcopy(original.model_sampling)
    make = model_patcher.ModelPatcherDynamic if dynamic else model_patcher.ModelPatcher
    rounded = make(model, patcher.load_device, patcher.offload_device)
    model.diffusion_model.load_state_dict(weights, assign=dynamic)
    return rounded
