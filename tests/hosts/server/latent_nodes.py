"""Nodes for the tests' ComfyUI. The small checkpoint has no text encoder and no VAE."""

import torch


class SeededPrompt:
    RETURN_TYPES = ("CONDITIONING",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"seed": ("INT",)}}

    def run(self, seed):
        return ([[torch.randn(1, 77, 768, generator=torch.Generator().manual_seed(seed)), {}]],)


class ShowLatent:
    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"latent": ("LATENT",)}}

    def run(self, latent):
        return {"ui": {"latent": latent["samples"].tolist()}}


NODE_CLASS_MAPPINGS = {"SeededPrompt": SeededPrompt, "ShowLatent": ShowLatent}
