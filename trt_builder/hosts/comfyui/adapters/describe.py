"""What kind of model ComfyUI has loaded."""

from typing import Any

from ....core.errors import NotCovered, UnsupportedModel
from ....core.host import Architecture, Host
from ....core.records import dtype_name
from ....models.unet.int8_layers import in_int8, rounded_layers, settings_for
from ....models.unet.ldm_unet import LDM_UNET
from ....weights.formats import settings_of
from ....weights.lease import stored
from ...config import DTYPES, plain_config
from ..private_api import LOADER, QUANTISED, UNETS, require
from . import describe_blocks

# By ComfyUI's model configuration. Inpainting, pix2pix and distilled models derive from these.
_LABELS = {"SD15": "SD 1", "SD20": "SD 2", "SDXL": "SDXL", "SDXLRefiner": "SDXL refiner"}
_IRRELEVANT = ("dtype", "attn_precision", "use_checkpoint")


def describe(patcher: Any, host: Host) -> Architecture:
    require(LOADER)
    model = patcher.model
    config = getattr(model, "model_config", model)
    name = type(config).__name__
    label = next((_LABELS[kind.__name__] for kind in type(config).__mro__ if kind.__name__ in _LABELS), None)
    if quantised := bool(getattr(config, "quant_config", None)):
        require(QUANTISED)
    if label is None:
        return describe_blocks.describe(patcher, host)
    require(UNETS)
    from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

    if type(getattr(model, "diffusion_model", None)) is not UNetModel:
        return describe_blocks.describe(patcher, host)
    dtype = dtype_name(model.get_dtype())
    if getattr(config, "custom_operations", None) or (quantised and not _is_as_we_round_it(model.diffusion_model)):
        raise UnsupportedModel(
            f"This {name} model is quantised or has another pack's layers. Its engines take 16 bits, and INT8 as "
            "precision 'int8' makes it."
        )
    computed = dtype_name(model.manual_cast_dtype or model.get_dtype())
    if dtype not in DTYPES or computed != dtype:
        raise UnsupportedModel(
            f"This {name} model keeps its weights in {dtype} and computes in {computed}, but engines read weights "
            "as they are stored. Load it with the default weight type, and start ComfyUI without --fp8 flags."
        )
    arguments = plain_config(config.unet_config, UNetModel, _IRRELEVANT)
    plain = Architecture("comfyui", LDM_UNET.name, label, dtype, arguments)
    return in_int8(plain) if quantised else plain


def _is_as_we_round_it(network: Any) -> bool:
    packed = {path: x for path, x in network.named_modules() if getattr(x, "quant_format", None)}
    try:
        found = {path: settings_of(layer, stored(layer)) for path, layer in packed.items()}
    except NotCovered:
        return False
    return found == {path: settings_for(layer) for path, layer in rounded_layers(network).items()}
