"""What kind of network a diffusers model is."""

import re
from dataclasses import replace
from typing import Any

import torch

from ...core.errors import UnsupportedModel
from ...core.host import Architecture
from ...core.precisions import DEFAULT_PRECISION
from ...core.records import dtype_name
from ...models.transformers import DIFFUSERS_TRANSFORMER
from ...models.unet.diffusers_unet import DIFFUSERS_UNET
from ...models.unet.int8_layers import in_int8
from ...models.vae.families import DIFFUSERS_VAE, WAN_VAE
from ...runtime.block.binding import storage_of
from ...weights.formats import INT8
from ...weights.resident import ResidentWeights
from ..config import DTYPES, LABELS, plain_config, require_plain_weights
from ..vaes import HALVES
from .host import HOST
from .interceptor import first_layer
from .lora import LoraLayers

DENOISERS = "unet", "transformer", "transformer_2"
_IMAGE_VAES = "AutoencoderKL", "AutoencoderKLFlux2"
_CAUSAL_VAES = "AutoencoderKLWan", "AutoencoderKLQwenImage"
VAES = *_IMAGE_VAES, *_CAUSAL_VAES
_SUPPORTED = {
    "addition_embed_type": (None, "text_time"),
    "class_embed_type": (None, "projection", "timestep"),
    "attention_type": ("default",),
    "dual_cross_attention": (False,),
    # IP-Adapter sets the second on a UNet that is otherwise plain.
    "encoder_hid_dim_type": (None, "ip_image_proj"),
}
# These change no block, and would keep checkpoints from sharing engines.
_IRRELEVANT = ("sample_size", "encoder_hid_dim_type")
_SHAPE_A_VAE = {"in_channels", "out_channels", "latent_channels", "block_out_channels", "layers_per_block", "act_fn"}
_SHAPE_A_VAE |= {"down_block_types", "up_block_types", "norm_num_groups", "mid_block_add_attention"}


def is_diffusers_own(network: Any, class_name: str) -> bool:
    return type(network).__name__ == class_name and type(network).__module__.startswith("diffusers.")


def denoisers_in(given: Any) -> list[Any]:
    """Return a pipeline's UNet or its transformers, or such a network itself."""
    networks = [each for name in DENOISERS if (each := getattr(given, name, None)) is not None] or [given]
    for network in networks:
        if hasattr(network, "_orig_mod"):
            raise UnsupportedModel("This model is compiled by torch.compile. Use either that or accelerate().")
        if not (is_diffusers_own(network, "UNet2DConditionModel") or is_transformer(network)):
            raise UnsupportedModel(
                f"{type(network).__name__} is not supported. Pass a UNet2DConditionModel or one of diffusers' own "
                "transformers, or a pipeline that has one."
            )
    return networks


def is_transformer(network: Any) -> bool:
    own = type(network).__module__.startswith("diffusers.models.transformers.")
    return own and hasattr(network, "config") and bool(DIFFUSERS_TRANSFORMER.find_blocks(network))


def describe_denoiser(network: Any) -> Architecture:
    """Describe a network as it is without its LoRAs."""
    with LoraLayers(network).bypassed(every=True):
        return _describe_transformer(network) if is_transformer(network) else describe(network)


def _describe_transformer(network: Any) -> Architecture:
    name, dtype = type(network).__name__, dtype_name(first_layer(network).weight.dtype)
    if dtype not in DTYPES:
        raise UnsupportedModel(f"This {name} has {dtype} weights. Load it in float16, bfloat16 or float32.")
    config: Any = {"network": name, "arguments": plain_config(network.config, type(network), ())}
    config["storage"] = _storage_of(DIFFUSERS_TRANSFORMER.find_blocks(network), dtype)
    label = re.sub(r"Transformer(\dD)?Model$", "", name) or name
    return Architecture("diffusers", DIFFUSERS_TRANSFORMER.name, label, dtype, config)


def describe(unet: Any) -> Architecture:
    require_plain_weights(unet, "Load it in float16, bfloat16 or float32.")
    for name, allowed in _SUPPORTED.items():
        if unet.config.get(name, allowed[0]) not in allowed:
            raise UnsupportedModel(
                f"A UNet2DConditionModel with {name}={unet.config[name]!r} is not supported. "
                "Engines are for the UNets of SD 1.x, SD 2.x and SDXL."
            )
    width = unet.config.cross_attention_dim
    if not isinstance(width, int):
        raise UnsupportedModel("A UNet2DConditionModel with a cross_attention_dim for each level is not supported.")
    config = plain_config(unet.config, type(unet), _IRRELEVANT)
    return Architecture(
        "diffusers", DIFFUSERS_UNET.name, LABELS.get(width, "UNet"), dtype_name(unet.conv_in.weight.dtype), config
    )


def at_precision(unet: Architecture, precision: str) -> Architecture:
    if unet.family == DIFFUSERS_TRANSFORMER.name and precision != DEFAULT_PRECISION:
        raise UnsupportedModel(f"In diffusers, precision {precision!r} is for UNets. Set it to 'default'.")
    return in_int8(unet) if precision == INT8.precision else unet


def describe_vae(vae: Any) -> dict[str, Architecture]:
    """Describe a VAE's "decoder" and its "encoder"."""
    require_plain_weights(vae, "Load it in float16, bfloat16 or float32.")
    if type(vae).__name__ in _CAUSAL_VAES:
        return {half: _describe_causal_vae(vae, half) for half in HALVES}
    config = {name: value for name, value in plain_config(vae.config, type(vae), ()).items() if name in _SHAPE_A_VAE}
    both = Architecture("diffusers", DIFFUSERS_VAE.name, "VAE", dtype_name(vae.decoder.conv_in.weight.dtype), config)
    return {half: replace(both, label=f"VAE {half}", config=config | {"half": half}) for half in HALVES}


def _describe_causal_vae(vae: Any, half: str) -> Architecture:
    name, dtype = type(vae).__name__, dtype_name(vae.decoder.conv_in.weight.dtype)
    config = {"network": name, "arguments": plain_config(vae.config, type(vae), ()), "half": half}
    config["storage"] = _storage_of(WAN_VAE.find_blocks(getattr(vae, half)), dtype)
    return Architecture("diffusers", WAN_VAE.name, f"{name.removeprefix('AutoencoderKL')} VAE {half}", dtype, config)


def _storage_of(blocks: dict[str, Any], dtype: str) -> Any:
    return storage_of(blocks, dtype, HOST, ResidentWeights(HOST, torch.device("cpu")))


def decodes_in_float32(pipeline: Any) -> bool:
    """Tell whether a pipeline widens its VAE for each image, as SDXL's does against overflows."""
    vae = pipeline.vae
    return hasattr(pipeline, "text_encoder_2") and vae.config.get("force_upcast") and dtype_name(vae.dtype) == "float16"
