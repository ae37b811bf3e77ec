"""What kind of VAE ComfyUI has loaded."""

import json
from collections.abc import Callable
from typing import Any

from ....core.host import Architecture, Host
from ....core.records import dtype_name, to_json
from ....models.vae.families import LDM_VAE, LTX_VAE, WAN_VAE, Vae
from ....runtime.block.binding import storage_of
from ...vaes import HALVES
from ..private_api import LOADER, VAES, require
from ..weights.memory import lender_for


def _wan(model: Any, **more: int) -> dict[str, Any]:
    names = "dim", "z_dim", "dim_mult", "num_res_blocks", "attn_scales", "temperal_downsample"
    return {name: getattr(model, name) for name in names} | more


def _wan_21(model: Any) -> dict[str, Any]:
    colours = model.encoder.conv1.in_channels, model.decoder.head[-1].out_channels
    return _wan(model) | ({} if colours == (3, 3) else {"image_channels": colours[0], "conv_out_channels": colours[1]})


def _wan_22(model: Any) -> dict[str, Any]:
    """Return the arguments of Wan 2.2's VAE, or of Qwen-Image 2.1's, which has its class and no patches."""
    first, patch = model.encoder.conv1, getattr(model, "patch_size", 2)
    own = {
        "image_channels": first.in_channels // patch**2,
        "patch_size": patch,
        "temporal_kernel": first.kernel_size[0],
    }
    return _wan(model, dec_dim=model.decoder.dim) | ({} if [*own.values()] == [3, 2, 3] else own)


# By class: the label, the family, and the arguments that a model was made with.
_CAUSAL: dict[str, tuple[str, Vae, Callable[[Any], dict[str, Any]]]] = {
    "comfy.ldm.wan.vae.WanVAE": ("Wan 2.1", WAN_VAE, _wan_21),
    "comfy.ldm.wan.vae2_2.WanVAE": ("Wan 2.2", WAN_VAE, _wan_22),
    "comfy.ldm.lightricks.vae.causal_video_autoencoder.VideoVAE": ("LTX", LTX_VAE, lambda x: {"config": x.config}),
}


def describe_vae(vae: Any, host: Host) -> dict[str, Architecture]:
    """Describe a VAE's "decoder" and its "encoder", if it is of a family of its own. Any other is a plain stage."""
    require(LOADER)
    require(VAES)
    vae.throw_exception_if_invalid()
    model, dtype = vae.first_stage_model, dtype_name(vae.vae_dtype)
    if (path := f"{type(model).__module__}.{type(model).__qualname__}") not in _CAUSAL:
        halves = HALVES if _is_ldm(model) else ()
        return {half: Architecture("comfyui", LDM_VAE.name, f"VAE {half}", dtype, _ldm(model, half)) for half in halves}
    (label, family, arguments), lender = _CAUSAL[path], lender_for(vae.patcher, host, vae.device, dtype)

    def describe(half: str) -> Architecture:
        storage = storage_of(family.find_blocks(getattr(model, half)), dtype, host, lender)
        config = {"network": path, "arguments": arguments(model), "half": half, "storage": storage}
        return Architecture("comfyui", family.name, f"{label} VAE {half}", dtype, json.loads(to_json(config)))

    return {half: describe(half) for half in HALVES}


def _is_ldm(model: Any) -> bool:
    from comfy.ldm.modules.diffusionmodules.model import Decoder, Encoder

    kinds = [type(getattr(model, half, None)) for half in HALVES]
    return kinds == [Decoder, Encoder] and len(getattr(model.decoder.conv_in, "kernel_size", ())) == 2


def _ldm(model: Any, half: str) -> dict[str, Any]:
    decoder, encoder = model.decoder, model.encoder
    own, levels = (decoder, decoder.up) if half == "decoder" else (encoder, encoder.down)
    config = {"z_channels": decoder.conv_in.in_channels, "in_channels": encoder.in_channels}
    config |= {"out_ch": decoder.conv_out.out_channels, "resolution": 256, "attn_resolutions": [], "half": half}
    multipliers = [level.block[-1].out_channels // own.ch for level in levels]
    return config | {"ch": own.ch, "ch_mult": multipliers, "num_res_blocks": own.num_res_blocks}
