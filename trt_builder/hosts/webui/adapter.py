"""WebUI's own backend: which UNet it has loaded, and what a call of it depends on."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ...core.errors import UnsupportedModel
from ...core.host import Architecture, Host
from ...core.reasons import Code, Reason
from ...core.records import dtype_name
from ...models.unet.stability_unet import STABILITY_UNET
from ...runtime.guards.patches import foreign_origin
from ...runtime.selection import EngineSelector
from ...runtime.unet.call import UNetCall
from ..config import LABELS, plain_config, require_plain_weights
from ..ldm_layout import prompt_width
from .factory import PACKAGES, ModelFactory
from .interceptor import ForwardInterceptor

# WebUI puts its own forwards on the layers' classes, and so does "networks", its LoRA extension. Where WebUI is
# not started, as in the benchmark, the factory's stand in for them.
_OWN_CODE = (*PACKAGES, "modules", "networks", ModelFactory.__module__)
_LORA_LAYERS = (nn.Linear, nn.Conv2d, nn.GroupNorm, nn.LayerNorm)
_IRRELEVANT = ("use_checkpoint", "use_fp16", "spatial_transformer_attn_type")


def host(architecture: Architecture | None = None) -> Host:
    folders = {name: next(iter(sys.modules[name].__path__)) for name in PACKAGES if name in sys.modules}
    return Host(_OWN_CODE, settings=folders, autocast=True)


def device() -> Any:
    import torch
    from modules import devices

    chosen = devices.device
    return torch.device("cuda", torch.cuda.current_device()) if chosen == torch.device("cuda") else chosen


def network(model: Any) -> Any:
    return model.model.diffusion_model


def describe(model: Any) -> Architecture:
    from omegaconf import OmegaConf

    unet = network(model)
    package, _, module = type(unet).__module__.partition(".")
    if package not in PACKAGES or module != "modules.diffusionmodules.openaimodel":
        raise UnsupportedModel(
            f"{type(unet).__name__} models are not supported. Engines are for SD 1.x, SD 2.x, SDXL and its refiner."
        )
    require_plain_weights(unet, "Set FP8 weight to Disable, under Settings > Optimizations.")
    settings = OmegaConf.load(model.used_config).model.params
    config = OmegaConf.to_container((settings.get("unet_config") or settings.network_config).params, resolve=True)
    config = plain_config(config, type(unet), _IRRELEVANT) | {"package": package}
    if not config.get("use_spatial_transformer"):
        raise UnsupportedModel("This UNet takes no prompt. Engines are for SD 1.x, SD 2.x, SDXL and its refiner.")
    label = LABELS.get(prompt_width(config), "UNet")
    return Architecture("webui", STABILITY_UNET.name, label, dtype_name(unet.time_embed[0].weight.dtype), config)


def begin(model: Any, selector: EngineSelector) -> ForwardInterceptor:
    """Return the interceptor of a model's UNet, at the start of a pass."""
    return ForwardInterceptor.begin(unet := network(model), selector, Calls(unet))


class Calls:
    """Turns the calls of one pass into the library's, or says why they run in PyTorch."""

    def __init__(self, unet: Any) -> None:
        self._unet = unet
        self._merged: Hashable = None

    def __call__(self, given: dict[str, Any], original: Callable[[], Tensor]) -> UNetCall | Reason:
        from modules import shared

        lora = sys.modules.get("networks")
        loras = getattr(lora, "loaded_networks", ())
        if obstacle := _setting_in_the_way(bool(loras)) or _hidden_patch(self._unet):
            return obstacle
        names = tuple((each.name, each.te_multiplier, each.unet_multiplier, each.dyn_dim) for each in loras)
        weights = shared.sd_model.sd_checkpoint_info.filename, names
        if hasattr(lora, "loaded_networks") and weights != self._merged:
            # WebUI merges LoRAs into a layer when that is first called, and engines call none.
            for layer in self._unet.modules():
                if isinstance(layer, _LORA_LAYERS):
                    lora.network_apply_weights(layer)  # type: ignore[union-attr]
            self._merged = weights
        return replace(plain_call(self._unet, given, original), weights=weights)


def plain_call(unet: Any, given: dict[str, Any], original: Callable[[], Tensor]) -> UNetCall:
    def forward(inputs: dict[str, Any]) -> Tensor:
        with _embedding_on_the_card(module):
            return type(unet).forward(unet, inputs["latent"], inputs["timestep"], inputs["prompt"], y=inputs["label"])

    names = {"latent": "x", "timestep": "timesteps", "prompt": "context", "label": "y"}
    patch = next((Code.UNKNOWN_ARGUMENT(name) for name in given if name not in names.values()), None)
    module = sys.modules[type(unet).__module__]
    for name, code in (("cat", module.th.cat), ("timestep_embedding", module.timestep_embedding)):
        if foreign := _foreign_in(code):
            patch = Code.FUNCTION_REPLACED(foreign, name)
    inputs = {ours: given.get(theirs) for ours, theirs in names.items()}
    return UNetCall.of(forward, inputs, guided=len(given["x"]) % 2 == 0, original=original, patch=patch)


@contextmanager
def _embedding_on_the_card(module: Any) -> Iterator[None]:
    """Have `sgm` make its frequencies on the card, since no CUDA graph can on the CPU. WebUI mends only `ldm`."""
    theirs = module.timestep_embedding

    def embedding(timesteps: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        with timesteps.device:
            return theirs(timesteps, *args, **kwargs)

    module.timestep_embedding = embedding
    try:
        yield
    finally:
        module.timestep_embedding = theirs


def _setting_in_the_way(has_loras: bool) -> Reason | None:
    from modules import devices, sd_unet, shared

    obstacles = {
        Code.SD_UNET: sd_unet.current_unet is not None,
        Code.LOW_VRAM: shared.cmd_opts.lowvram,
        Code.HYPERNETWORK: shared.loaded_hypernetworks,
        Code.UNMERGED_LORAS: has_loras and shared.opts.lora_functional,
        Code.UPCAST_SAMPLING: devices.unet_needs_upcast,
        Code.MANUAL_CAST: hasattr(nn.Linear, "org_forward"),
    }
    return next((code() for code, present in obstacles.items() if present), None)


def _hidden_patch(unet: Any) -> Reason | None:
    """Return a patch of a class that is disguised as WebUI's own code by its `CondFunc`."""
    module = sys.modules[type(unet).__module__]
    attention = sys.modules[module.SpatialTransformer.__module__]
    classes = [type(unet), module.TimestepEmbedSequential, module.ResBlock, module.SpatialTransformer]
    classes += [attention.BasicTransformerBlock, attention.CrossAttention, attention.GEGLU]
    for kind in (*classes, *_LORA_LAYERS):
        if not foreign_origin(kind.forward, _OWN_CODE) and (foreign := _foreign_in(kind.forward)):
            return Code.FUNCTION_REPLACED(foreign, f"{kind.__name__}.forward")
    return None


def _foreign_in(code: Any) -> str | None:
    if getattr(code, "__module__", None) != "modules.sd_hijack_utils" or not getattr(code, "__closure__", None):
        return foreign_origin(code, _OWN_CODE)
    wrapped = vars(code.__closure__[0].cell_contents).values()
    return next(filter(None, map(_foreign_in, filter(callable, wrapped))), None)
