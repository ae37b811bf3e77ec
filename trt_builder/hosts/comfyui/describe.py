"""What kind of model ComfyUI has loaded."""

from typing import Any

from ...errors import UnsupportedModel
from ...families.ldm_unet import LDM_UNET
from ...host import Architecture
from ..config import DTYPES, dtype_name, plain_config

# By ComfyUI's model configuration. Inpainting, pix2pix and distilled models derive from these.
_LABELS = {"SD15": "SD 1", "SD20": "SD 2", "SDXL": "SDXL", "SDXLRefiner": "SDXL refiner"}
_IRRELEVANT = ("dtype", "attn_precision", "use_checkpoint")


def describe(patcher: Any) -> Architecture:
    from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

    model = patcher.model
    config = getattr(model, "model_config", model)
    name = type(config).__name__
    label = next((_LABELS[kind.__name__] for kind in type(config).__mro__ if kind.__name__ in _LABELS), None)
    if label is None or type(getattr(model, "diffusion_model", None)) is not UNetModel:
        raise UnsupportedModel(
            f"{name} models are not supported. Engines are for the UNets of SD 1.x, SD 2.x, SDXL and its refiner. "
            "Connect this model to the sampler directly."
        )
    dtype = dtype_name(model.get_dtype())
    if config.custom_operations is not None or getattr(config, "quant_config", None):
        raise UnsupportedModel(
            f"This {name} model is quantised (GGUF or the like), and engines cannot read its weights. "
            "Load a checkpoint in float16."
        )
    computed = dtype_name(model.manual_cast_dtype or model.get_dtype())
    if dtype not in DTYPES or computed != dtype:
        raise UnsupportedModel(
            f"This {name} model keeps its weights in {dtype} and computes in {computed}, but engines read weights "
            "as they are stored. Load it with the default weight type, and start ComfyUI without --fp8 flags."
        )
    return Architecture(
        "comfyui", LDM_UNET.name, label, dtype, plain_config(config.unet_config, UNetModel, _IRRELEVANT)
    )
