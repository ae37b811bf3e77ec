"""Which network Forge has loaded, and what a call of a UNet depends on."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...core.errors import UnsupportedModel
from ...core.host import Architecture, Host
from ...core.reasons import Code, Reason
from ...core.records import dtype_name
from ...cuda.torch_api import tree_leaves
from ...models.unet.ldm_patches import patch_in_options
from ...models.unet.ldm_unet import LDM_UNET
from ...runtime.guards.patches import foreign_origin
from ...runtime.selection import EngineSelector
from ...runtime.unet.call import UNetCall, fresh
from ...runtime.unet.options import option_reader
from ..config import LABELS, plain_config, require_plain_weights
from ..webui.interceptor import ForwardInterceptor
from . import neo, transformers

_INPUTS = {"latent": "x", "timestep": "timesteps", "prompt": "context", "label": "y", "control": "control"}
_KNOWN_ARGUMENTS = {*_INPUTS.values(), "transformer_options", "control_model"}
# Neo's online LoRAs are the last two.
_CHANGES_AT_USE = "parameters_manual_cast", "forge_online_loras", "weight_function", "bias_function"
_REMEDY = "Set Diffusion in Low Bits to Automatic, and load a checkpoint in float16."


def host(architecture: Architecture | None = None) -> Host:
    if architecture and architecture.family != LDM_UNET.name:
        return neo.host()
    return Host("backend", patches_at_use=_is_altered)


def device() -> Any:
    from backend import memory_management

    return memory_management.get_torch_device()


def network(model: Any) -> Any:
    if not hasattr(model, "forge_objects"):
        raise UnsupportedModel("No checkpoint is loaded. Choose one at the top of the page.")
    return model.forge_objects.unet.model.diffusion_model


def describe(model: Any) -> Architecture:
    unet = network(model)
    if hasattr(model.forge_objects.unet.model, "_torch_compile_config"):
        raise UnsupportedModel("This model is compiled by torch.compile. Disable that to use engines.")
    if type(unet).__name__ != "IntegratedUNet2DConditionModel":
        if neo.is_running():
            return transformers.describe(unet, type(model).__name__)
        raise UnsupportedModel(
            f"{type(model).__name__} models get engines in Forge Neo. Here those are for SD 1.x, SD 2.x and SDXL."
        )
    stored, computed = dtype_name(unet.storage_dtype), dtype_name(unet.computation_dtype)
    if stored != computed:
        raise UnsupportedModel(
            f"This model keeps its weights in {stored} and computes in {computed}, but engines read weights as they "
            f"are stored. {_REMEDY}"
        )
    require_plain_weights(unet, _REMEDY)
    config = plain_config(unet.config, type(unet), ("use_checkpoint",))
    return Architecture("forge", LDM_UNET.name, LABELS.get(config["context_dim"], "UNet"), stored, config)


def begin(model: Any, selector: EngineSelector) -> ForwardInterceptor:
    """Return the interceptor of a model's network, at the start of a pass."""
    if selector.target.architecture.family == LDM_UNET.name:
        return ForwardInterceptor.begin(unet := network(model), selector, Calls(unet))
    weights = model.forge_objects.unet.patches_uuid
    return transformers.TransformerInterceptor.begin(network(model), selector, lambda: weights)


class Calls:
    """Turns the calls of one pass into the library's, or says why they run in PyTorch."""

    def __init__(self, unet: Any) -> None:
        self._unet, self._can_read = unet, option_reader(unet, "backend")
        self._module: Any = sys.modules[type(unet).__module__]

    def __call__(self, given: dict[str, Any], original: Callable[[], Tensor]) -> UNetCall | Reason:
        unet, module, options = self._unet, self._module, given.get("transformer_options") or {}
        for name in ("checkpoint", "attention_function"):
            if foreign := foreign_origin(getattr(module, name, len), ("backend", "builtins")):
                return Code.FUNCTION_REPLACED(foreign, name)
        inputs = {ours: given.get(theirs) for ours, theirs in _INPUTS.items()}
        patch = patch_in_options(options, self._can_read) or self._other_patch(given)
        if not patch:
            # Forge computes a part of this on the CPU, which no CUDA graph can hold.
            inputs["time"] = module.timestep_embedding(given["timesteps"], unet.model_channels)
            inputs["control"] = fresh(inputs["control"])
        guided = len(options.get("cond_or_uncond", ())) == 2 and not (inputs["control"] or {}).get("input")
        return UNetCall.of(self._forward, inputs, guided=guided, original=original, patch=patch)

    def _forward(self, inputs: dict[str, Any]) -> Tensor:
        module, embed = self._module, self._module.timestep_embedding
        module.timestep_embedding = lambda *args, **kwargs: inputs["time"]
        try:
            return type(self._unet).forward(self._unet, *(inputs[name] for name in _INPUTS), {})
        finally:
            module.timestep_embedding = embed

    def _other_patch(self, given: dict[str, Any]) -> Reason | None:
        if unknown := given.keys() - _KNOWN_ARGUMENTS:
            return Code.UNKNOWN_ARGUMENT(min(unknown))
        if not all(leaf is None or isinstance(leaf, Tensor) for leaf in tree_leaves(given.get("control"))):
            return Code.CONTROL_NOT_TENSORS()
        for name in ("apply_control", "timestep_embedding"):
            if foreign := foreign_origin(getattr(self._module, name), "backend"):
                return Code.FUNCTION_REPLACED(foreign, name)
        return None


def _is_altered(layer: Any) -> bool:
    scaled = getattr(layer, "scale_weight", None) is not None
    return scaled or any(getattr(layer, name, None) for name in _CHANGES_AT_USE)
