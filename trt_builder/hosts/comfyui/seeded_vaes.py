"""VAEs of the real architectures with seeded random weights, as Load VAE gives them."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ...weights.seeded import seed_weights, seeded_tensor, weights_on_meta

_CPU = torch.device("cpu")
_LDM = {"resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128, "num_res_blocks": 2, "double_z": True}
_LDM |= {"ch_mult": [1, 2, 4, 4], "attn_resolutions": []}  # type: ignore[dict-item]
_WAN: dict[str, Any] = {"attn_scales": [], "temperal_downsample": [False, True, True]}
_QWEN_21 = _WAN | {"temperal_downsample": [False, True, True, True], "dim_mult": [1, 2, 4, 8, 8], "z_dim": 64}
_QWEN_21 |= {"image_channels": 4, "patch_size": 1, "temporal_kernel": 1}


def seeded_vae(kind: str = "sd", file: Path | None = None, **changes: Any) -> Any:
    """One of "sd", "flux", "flux2", "wan21", "wan22", "qwen21" and "ltx". With `file`, it goes by way of that."""
    from comfy import sd, utils

    with weights_on_meta():
        network = _network(kind, changes)
    weights = {name: _as_trained(name, each) for name, each in seed_weights(network, _CPU).state_dict().items()}
    weights = {name: each for name, each in weights.items() if kind != "flux" or "quant_conv" not in name}
    metadata = {"config": json.dumps({"vae": network.config})} if kind == "ltx" else None
    if file:
        save_file(weights, file, metadata)
        weights, metadata = utils.load_torch_file(str(file), return_metadata=True)
    return sd.VAE(sd=weights, metadata=metadata)


def _network(kind: str, changes: dict[str, Any]) -> Any:
    from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
    from comfy.ldm.models.autoencoder import AutoencoderKL
    from comfy.ldm.wan import vae, vae2_2

    if kind == "wan21":
        return vae.WanVAE(**_WAN | {"dim": 96, "z_dim": 16} | changes)
    if kind == "wan22":
        return vae2_2.WanVAE(**_WAN | {"z_dim": 48} | changes)
    if kind == "qwen21":
        return vae2_2.WanVAE(**_QWEN_21 | changes)
    if kind == "ltx":
        plain = VideoVAE.get_default_config(nn.Module(), 2) | {"timestep_conditioning": False}
        return VideoVAE(config=plain | changes)
    channels = {"sd": 4, "flux": 16, "flux2": 32}[kind]
    config = _LDM | {"z_channels": channels, "batch_norm_latent": kind == "flux2"}
    return AutoencoderKL(ddconfig=config | changes, embed_dim=channels)


def _as_trained(name: str, weight: Tensor) -> Tensor:
    """A norm's gains lie near 1, and the latents' statistics are no parameters."""
    if name.endswith(("gamma", "std-of-means")):
        return 1 + 0.1 * seeded_tensor(tuple(weight.shape), weight.dtype, _CPU)
    return torch.zeros_like(weight) if name.endswith("mean-of-means") else weight
