"""What kind of network a diffusers model is."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...core.errors import UnsupportedModel
from ...core.host import Architecture, Host
from ...core.precisions import DEFAULT_PRECISION, PRECISIONS
from ...core.records import digest, dtype_name
from ...models.transformers import DIFFUSERS_TRANSFORMER
from ...models.unet.diffusers_unet import DIFFUSERS_UNET
from ...models.unet.int8_layers import in_int8
from ...models.vae.families import DIFFUSERS_VAE
from ...runtime.block.binding import storage_of
from ...runtime.block.patches import unknown_layers
from ...weights.formats import INT8, formats_in, is_packed
from ...weights.resident import ResidentWeights
from ..config import DTYPES, LABELS, plain_config, require_plain_weights
from ..vaes import HALVES
from . import own_code
from .classes import UNETS, VAES, VIDEO_VAES, base_of
from .host import HOST, adopt_gguf
from .int8_copies import with_empty_copies
from .interceptor import compute_dtype, first_layers
from .lora import LoraLayers

DENOISERS = "unet", "transformer", "transformer_2"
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
    return base_of(network, [class_name]) is type(network)


def denoisers_in(given: Any) -> list[Any]:
    """Return a pipeline's UNet or its transformers, or the network that is given by itself."""
    networks = [each for name in DENOISERS if (each := getattr(given, name, None)) is not None] or [given]
    if isinstance(given, nn.Module) and not all(map(has_a_constructor, networks)):  # Such a name is then by chance.
        networks = [given]
    for network in networks:
        if hasattr(network, "_orig_mod"):
            raise UnsupportedModel("This model is compiled by torch.compile. Use either that or accelerate().")
        if not (base_of(network, UNETS[:1]) or is_transformer(network)):
            raise UnsupportedModel(
                f"{type(network).__name__} is not supported. Pass a UNet2DConditionModel, a module with repeated "
                "blocks in a list, such as a transformer, or a pipeline that has one."
            )
    return networks


def is_transformer(network: Any) -> bool:
    """Tell whether a network has blocks to trace. diffusers' UNets and VAEs have families of their own."""
    if not isinstance(network, nn.Module) or base_of(network, (*UNETS, *VAES)):
        return False
    return bool(DIFFUSERS_TRANSFORMER.find_blocks(network))


def has_a_constructor(network: Any) -> bool:
    """Tell whether the build process can make a network from its configuration."""
    return bool(base_of(network, UNETS)) or (
        type(network).__module__.startswith("diffusers.models.transformers.") and hasattr(network, "config")
    )


def blocks_of(network: Any) -> list[Any]:
    return list(DIFFUSERS_TRANSFORMER.find_blocks(network).values())


def host_of(network: Any) -> Host:
    with LoraLayers(network).bypassed(every=True):
        return HOST if has_a_constructor(network) else own_code.host_for(blocks_of(network))


def describe_denoiser(network: Any, precision: str = DEFAULT_PRECISION, host: Host = HOST) -> Architecture:
    """Describe a network as it will compute, without its LoRAs."""
    with LoraLayers(network).bypassed(every=True):
        if not is_transformer(network):
            return at_precision(describe(network), precision)
        stored = _describe_transformer(network, host)
        if precision not in PRECISIONS or precision in {DEFAULT_PRECISION, *(x.precision for x in formats_in(stored))}:
            return stored
        if precision != INT8.precision:
            raise UnsupportedModel(
                f"For {stored.label}, precision {precision!r} needs weights that are stored so, and these are not. "
                "Call its enable_layerwise_casting first, or set precision to 'default'."
            )
        if is_quantised(network):
            raise UnsupportedModel(
                f"{stored.label} is quantised already, and the errors would add up. Set precision to 'default'."
            )
        with with_empty_copies(network):
            rounded = _describe_transformer(network, host, stored.dtype)
        return replace(rounded, label=f"{rounded.label} INT8")


def is_quantised(network: Any) -> bool:
    return any(is_packed(weight) or weight.element_size() == 1 for weight in network.parameters())


def _describe_transformer(network: Any, host: Host, dtype: str | None = None) -> Architecture:
    name, dtype = type(network).__name__, dtype or compute_dtype(network, first_layers(network)[0])
    if dtype not in DTYPES:
        raise UnsupportedModel(f"This {name} computes in none of float16, bfloat16 and float32. Load it in one.")
    if any(type(layer).__name__ == "GGUFLinear" for layer in network.modules()):
        adopt_gguf()
    blocks = DIFFUSERS_TRANSFORMER.find_blocks(network)
    if has_a_constructor(network):
        config: Any = {"network": name, "arguments": plain_config(network.config, type(network), ())}
    else:
        blocks = {str(at): block for at, block in enumerate(blocks.values())}
        config = {"code": own_code.OwnCode([*blocks.values()]).state()}
        config["kinds"] = digest(
            [DIFFUSERS_TRANSFORMER.kind(x, without=[*unknown_layers(x, host)]) for x in blocks.values()]
        )
    config["storage"] = _storage_of(blocks, dtype, host)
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
    config = plain_config(unet.config, base_of(unet, UNETS), _IRRELEVANT)
    return Architecture(
        "diffusers", DIFFUSERS_UNET.name, LABELS.get(width, "UNet"), dtype_name(unet.conv_in.weight.dtype), config
    )


def at_precision(unet: Architecture, precision: str) -> Architecture:
    return in_int8(unet) if precision == INT8.precision else unet


def describe_vae(vae: Any) -> dict[str, Architecture]:
    """Describe a VAE's "decoder" and its "encoder"."""
    require_plain_weights(vae, "Load it in float16, bfloat16 or float32.")
    if (kind := base_of(vae, VAES)).__name__ in VIDEO_VAES:
        return {half: _describe_video_vae(vae, kind, half) for half in HALVES}
    config = {name: value for name, value in plain_config(vae.config, kind, ()).items() if name in _SHAPE_A_VAE}
    both = Architecture("diffusers", DIFFUSERS_VAE.name, "VAE", dtype_name(vae.decoder.conv_in.weight.dtype), config)
    return {half: replace(both, label=f"VAE {half}", config=config | {"half": half}) for half in HALVES}


def _describe_video_vae(vae: Any, kind: type, half: str) -> Architecture:
    name, dtype = kind.__name__, dtype_name(next(vae.decoder.conv_in.parameters()).dtype)
    config, family = {"network": name, "arguments": plain_config(vae.config, kind, ()), "half": half}, VIDEO_VAES[name]
    config["storage"] = _storage_of(family.find_blocks(getattr(vae, half)), dtype, HOST)
    return Architecture("diffusers", family.name, f"{name.removeprefix('AutoencoderKL')} VAE {half}", dtype, config)


def _storage_of(blocks: dict[str, Any], dtype: str, host: Host) -> Any:
    return storage_of(blocks, dtype, host, ResidentWeights(host, torch.device("cpu")))


def decodes_in_float32(pipeline: Any) -> bool:
    """Tell whether a pipeline widens its VAE for each image, as SDXL's does against overflows."""
    vae = pipeline.vae
    return hasattr(pipeline, "text_encoder_2") and vae.config.get("force_upcast") and dtype_name(vae.dtype) == "float16"
