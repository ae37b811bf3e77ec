"""The models whose calls are known beforehand, so that they can be built with no image. Their blocks are traced too."""

from typing import Any

from ..core.tree_spec import length, tensor
from .traced import TracedFamily

Config = dict[str, Any]


def _image(channels: int) -> Any:
    return tensor("batch", channels, "height", "width")


def _prompt(width: int) -> Any:
    return tensor("batch", "tokens", width)


def _sd3(config: Config) -> Config:
    width = config.get("context_embedder_config", {}).get("params", {}).get("in_features", 4096)
    return {"latent": _image(config["in_channels"]), "context": _prompt(width)}


def _wan(config: Config) -> Config:
    latent = tensor("batch", config["in_dim"], "frames", "height", "width")
    return {"latent": latent, "context": _prompt(config.get("text_dim", 4096))}


def _svd(config: Config) -> Config:
    given = {"latent": _image(config["in_channels"]), "context": _prompt(config["context_dim"])}
    return given | {"y": tensor("batch", config["adm_in_channels"]), "num_video_frames": length("frames")}


AURAFLOW = TracedFamily(
    name="auraflow",
    label="AuraFlow",
    network="comfy.ldm.aura.mmdit.MMDiT",
    classes=("MMDiTBlock", "DiTBlock"),
    example=lambda config: {"latent": _image(config.get("in_channels", 4)), "context": _prompt(config["cond_seq_dim"])},
    usual_tokens=256,
)
FLUX = TracedFamily(
    name="flux",
    label="Flux",
    network="comfy.ldm.flux.model.Flux",
    suits=lambda config: not (config.get("global_modulation") or config.get("yak_mlp")),
    classes=("DoubleStreamBlock", "SingleStreamBlock"),
    example=lambda config: {"latent": _image(config["in_channels"]), "context": _prompt(config["context_in_dim"])},
    references=lambda config, count: {"ref_latents": [_image(config["in_channels"])] * count},
    usual_tokens=256,
    guided=False,
)
SD3 = TracedFamily(
    name="sd3",
    label="SD 3",
    network="comfy.ldm.modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper",
    classes=("JointBlock",),
    example=_sd3,
    usual_tokens=154,
)
SVD = TracedFamily(
    name="svd",
    label="SVD",
    network="comfy.ldm.modules.diffusionmodules.openaimodel.UNetModel",
    suits=lambda config: bool(config.get("use_temporal_attention")),
    classes=("BasicTransformerBlock", "VideoResBlock"),
    example=_svd,
    usual_tokens=1,
    frames_in_batch="num_video_frames",
    idle_options=(*TracedFamily.idle_options, "block", "block_index"),
)
WAN = TracedFamily(
    name="wan",
    label="Wan",
    network="comfy.ldm.wan.model.WanModel",
    classes=("WanAttentionBlock",),
    example=_wan,
    usual_tokens=512,
)
UNKNOWN = TracedFamily(name="unknown")
"""Any other model. Its calls are learnt from a real image."""
HELD = "_trt_builder_held"
"""On a block of a script's own class: a checksum of the objects that it holds."""
DIFFUSERS_TRANSFORMER = TracedFamily(name="diffusers-transformer", settings=("processor", HELD))
