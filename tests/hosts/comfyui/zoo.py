"""The architectures that ComfyUI's users run, small, with seeded weights."""

from dataclasses import dataclass, field

import pytest
import torch
from small_models import CHROMA, DTYPE, FLUX, FLUX2, HIDREAM, QWEN, WAN, WIDTH, noise

from trt_builder.bench.fixtures import comfyui_sampling
from trt_builder.bench.fixtures.comfyui_transformers import seeded_model
from trt_builder.hosts.comfyui.panel.benchmark import streams_of


@dataclass(frozen=True)
class Architecture:
    name: str
    """In `comfy.supported_models`."""
    config: dict
    channels: int = 16
    scale: int = 8
    """Pixels to a latent's side. With 0, the latent is a sound."""
    frames: int = 0
    audio: tuple = ()
    cfg: float = 1.0
    prompt_width: int = WIDTH
    extras: dict = field(default_factory=dict)
    """Of the conditioning. Each is made from the number of tokens and the latent."""

    def load(self, dtype=DTYPE, stored=None):
        from comfy import supported_models

        if not hasattr(supported_models, self.name):
            pytest.skip(f"THIS COMFYUI LACKS {self.name}, so it was not tested.")
        return seeded_model(self.name, getattr(supported_models, self.name).unet_config | self.config, dtype, stored)

    def sample(self, model, tokens=(12, 12), width=128, height=128):
        sides = (height // self.scale, width // self.scale) if self.scale else (width // 4,)
        latent = torch.zeros(1, self.channels, *[self.frames] * bool(self.frames), *sides)

        def prompt(seed, count):
            extras = {name: make(count, latent) for name, make in self.extras.items()}
            return [[noise(1, count, self.prompt_width, seed=seed), {"pooled_output": noise(1, WIDTH)} | extras]]

        prompts = list(map(prompt, (1, 2), tokens))
        empty = comfyui_sampling.empty_latent([latent.shape, *filter(None, [self.audio])])
        return streams_of(comfyui_sampling.sample(model, *prompts, empty, 2, self.cfg))


def _first_frame_given(tokens, latent):
    return comfyui_sampling.mask_of_later_frames([(1, 1, *latent.shape[2:])])


_MASK = {"attention_mask": lambda tokens, latent: torch.ones(1, tokens, dtype=torch.long)}
_REFERENCE = {"reference_latents": lambda tokens, latent: [noise(*latent.shape)]}
_FROM_AN_IMAGE = {"concat_latent_image": lambda tokens, latent: noise(*latent.shape), "concat_mask": _first_frame_given}
_T5 = {"t5xxl_ids": lambda tokens, latent: torch.arange(tokens), "t5xxl_weights": lambda count, _: torch.ones(count)}

_TWO_LAYERS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32}
_H3 = {"hidden_size": 96, "ffn_hidden_size": 128, "text_dim": WIDTH, "time_embed_hidden_size": WIDTH}
_H3 |= _TWO_LAYERS | {"time_embed_dim": 32, "rope_inv_freq_len": 4}
_LTX = _TWO_LAYERS | {"cross_attention_dim": WIDTH, "caption_channels": WIDTH}
_LTX2 = _LTX | {"audio_cross_attention_dim": 32, "audio_attention_head_dim": 16, "audio_num_attention_heads": 2}
_LTX2 |= {"connector_attention_head_dim": 32, "connector_num_attention_heads": 2, "rope_type": "split"}
_LTX2 |= {"use_middle_indices_grid": True, "causal_temporal_positioning": True}
_LUMINA = {"patch_size": 2, "in_channels": 16, "cap_feat_dim": WIDTH, "n_layers": 2, "n_heads": 2, "qk_norm": True}
_LUMINA |= {"axes_lens": [1536, 512, 512], "dim": 64, "n_kv_heads": 1, "axes_dims": [8, 12, 12]}
_ZIMAGE = _LUMINA | {"dim": 256, "n_kv_heads": 2, "axes_dims": [32, 48, 48], "rope_theta": 256.0, "time_scale": 1000.0}
_ZIMAGE |= {"ffn_dim_multiplier": 8 / 3, "z_image_modulation": True, "pad_tokens_multiple": 32}
_KREA = {"features": 64, "heads": 2, "kvheads": 1, "layers": 2}
_KREA |= {"txtdim": 32, "txtlayers": 2, "txtheads": 2, "txtkvheads": 2}
_KLEIN = FLUX2.config | {"default_ref_method": "index", "ref_index_scale": 10.0}
_HUNYUAN = {key: value for key, value in FLUX.config.items() if key not in ("image_model", "txt_ids_dims")}
_HUNYUAN |= {"patch_size": [1, 2, 2], "guidance_embed": True, "byt5": False, "meanflow": False, "meanflow_sum": False}
_HUNYUAN |= {"use_cond_type_embedding": False, "vision_in_dim": None}
_HUNYUAN15 = _HUNYUAN | {"in_channels": 65, "out_channels": 32, "patch_size": [1, 1, 1], "vec_in_dim": None}
_HUNYUAN15 |= {"guidance_embed": False, "use_cond_type_embedding": True, "vision_in_dim": 1152, "meanflow_sum": True}
_COSMOS = {"max_img_h": 240, "max_img_w": 240, "max_frames": 128, "in_channels": 16, "out_channels": 16}
_COSMOS |= {"patch_spatial": 2, "patch_temporal": 1, "model_channels": 96, "num_heads": 2, "num_blocks": 2}
_COSMOS |= {"crossattn_emb_channels": WIDTH, "pos_emb_cls": "rope3d", "pos_emb_learnable": True}
_COSMOS |= {"use_adaln_lora": True, "adaln_lora_dim": 16, "rope_enable_fps_modulation": False}
_ACE = dict.fromkeys(("hidden_size", "encoder_hidden_size", "fsq_dim", "text_hidden_dim"), WIDTH)
_ACE |= dict.fromkeys(("num_heads", "encoder_num_heads", "num_dit_layers", "num_lyric_layers", "num_timbre_layers"), 2)
_ACE |= {"head_dim": 32, "num_kv_heads": 1, "intermediate_size": 128, "encoder_intermediate_size": 128}
_WAN_5B = WAN.config | {"in_dim": 48, "out_dim": 48}
_VACE = WAN.config | {"model_type": "vace", "vace_in_dim": 96, "vace_layers": 2}
_ANIMA = _COSMOS | {"crossattn_emb_channels": 1024}
_QWEN_2511 = QWEN.config | {"default_ref_method": "index_timestep_zero"}
_AXES, _SIZES = (8, 12, 12), {"num_layers": 2, "num_attention_heads": 2, "hidden_size": 64}
_COG = _TWO_LAYERS | {"time_embed_dim": 32, "text_embed_dim": WIDTH, "use_rotary_positional_embeddings": True}
_ERNIE = _SIZES | {"ffn_hidden_size": 96, "text_in_dim": WIDTH, "rope_axes_dim": _AXES}
_IDEOGRAM = _TWO_LAYERS | {"intermediate_size": 96, "adaln_dim": 32, "llm_features_dim": WIDTH}
_KANDINSKY = {"in_text_dim": WIDTH, "in_text_dim2": WIDTH, "time_dim": 32, "model_dim": 64, "ff_dim": 96}
_OMNIGEN = _SIZES | {"num_kv_heads": 1, "multiple_of": 32, "axes_dim_rope": _AXES, "text_feat_dim": WIDTH}
_QWEN_21 = _TWO_LAYERS | {"context_in_dim": WIDTH, "axes_dims_rope": _AXES}
_FLUX3 = {"hidden_size": 128, "num_heads": 1, "depth": 1, "depth_single_blocks": 2}

ZOO = {
    "ACE-Step 1.5": Architecture("ACEStep15", _ACE, 64, 0, extras={"conditioning_lyrics": lambda *_: noise(1, 9, 64)}),
    "Anima": Architecture("Anima", _ANIMA, frames=1, cfg=3.0, prompt_width=1024, extras=_T5),
    "Chroma": Architecture("Chroma", CHROMA.config, cfg=3.0),
    "CogVideoX": Architecture("CogVideoX_T2V", _COG, frames=2),
    "Cosmos Predict2": Architecture("CosmosT2IPredict2", _COSMOS, frames=1, cfg=3.0),
    "ERNIE-Image": Architecture("ErnieImage", _ERNIE, 128, 16),
    "Flux.1": Architecture("Flux", FLUX.config),
    "Flux.1 Kontext": Architecture("Flux", FLUX.config, extras=_REFERENCE),
    "Flux.2": Architecture("Flux2", _KLEIN, 128, 16),
    "Flux.2 editing": Architecture("Flux2", _KLEIN, 128, 16, extras=_REFERENCE),
    "Flux 3": Architecture("Flux3", _FLUX3, 128, 16, prompt_width=20480),
    "HiDream": Architecture("HiDream", HIDREAM.config, extras={"conditioning_llama3": lambda n, _: noise(1, 4, n, 64)}),
    "HunyuanVideo": Architecture("HunyuanVideo", _HUNYUAN, frames=2, extras={"guidance": lambda *_: 6.0}),
    "HunyuanVideo 1.5": Architecture("HunyuanVideo15", _HUNYUAN15, 32, 16, frames=2, cfg=3.0),
    "Ideogram 4": Architecture("Ideogram4", _IDEOGRAM | {"mrope_section": (6, 5, 5)}, 128, 16),
    "JoyImage": Architecture("JoyImage", _SIZES | {"text_dim": WIDTH, "rope_dim_list": list(_AXES)}, frames=1),
    "Kandinsky 5": Architecture("Kandinsky5", _KANDINSKY | {"num_visual_blocks": 2, "axes_dims": _AXES}, frames=2),
    "Krea 2": Architecture("Krea2", _KREA, frames=1),
    "Lens": Architecture("Lens", _TWO_LAYERS | {"enc_hidden_dim": 16, "axes_dims_rope": _AXES}, 128, 16),
    "LTX-2": Architecture("LTXAV", _LTX2, 128, 32, frames=2, audio=(1, 8, 9, 16), cfg=3.0, prompt_width=2 * WIDTH),
    "LTX-Video": Architecture("LTXV", _LTX, 128, 32, frames=2, cfg=3.0, extras=_MASK),
    "Lumina 2": Architecture("Lumina2", _LUMINA, cfg=3.0),
    "MageFlow": Architecture(
        "MageFlow", _TWO_LAYERS | {"joint_attention_dim": WIDTH, "axes_dims_rope": _AXES}, 128, 16
    ),
    "MiniMax H3": Architecture("MiniMaxH3", _H3, 24, 16, frames=2, audio=(1, 32, 2, 8)),
    "OmniGen2": Architecture("Omnigen2", _OMNIGEN, extras=_MASK),
    "Qwen-Image": Architecture("QwenImage", QWEN.config, frames=1, cfg=3.0),
    "Qwen-Image 2.1": Architecture("QwenImage21", _QWEN_21, 64, 16),
    "Qwen-Image 2.1 editing": Architecture("QwenImage21", _QWEN_21, 64, 16, extras=_REFERENCE),
    "Qwen-Image-Edit": Architecture("QwenImage", QWEN.config, frames=1, cfg=3.0, extras=_REFERENCE),
    "Qwen-Image-Edit 2511": Architecture("QwenImage", _QWEN_2511, frames=1, cfg=3.0, extras=_REFERENCE),
    "Wan from text": Architecture("WAN21_T2V", WAN.config, frames=2, cfg=3.0),
    "Wan from an image": Architecture(
        "WAN21_T2V", WAN.config | {"in_dim": 36}, frames=2, cfg=3.0, extras=_FROM_AN_IMAGE
    ),
    "Wan 2.2 5B": Architecture("WAN22_T2V", _WAN_5B, 48, 16, frames=2, cfg=3.0),
    "Wan VACE": Architecture("WAN21_Vace", _VACE, frames=2, cfg=3.0),
    "Z-Image": Architecture("ZImage", _ZIMAGE, extras=_MASK),
}
