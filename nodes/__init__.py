"""The nodes. Saved workflows hold their ids, the names of their inputs, and the order of their widgets."""

from ..trt_builder.hosts.comfyui.switch.prompts import INSERTED
from .build import BuildTRTEngine
from .loader import TensorRTUNetLoader
from .switched import SwitchedModel, SwitchedVAE
from .vae_loader import TensorRTVAELoader

NODE_CLASS_MAPPINGS = {
    "BuildTRTEngine": BuildTRTEngine,
    "TensorRTUNetLoader": TensorRTUNetLoader,
    "TensorRTVAELoader": TensorRTVAELoader,
    INSERTED["MODEL"]: SwitchedModel,
    INSERTED["VAE"]: SwitchedVAE,
}
NODE_DISPLAY_NAME_MAPPINGS = {
    "BuildTRTEngine": "Build TRT Engine",
    "TensorRTUNetLoader": "TensorRT UNet Loader",
    "TensorRTVAELoader": "TensorRT VAE Loader",
}
