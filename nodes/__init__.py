"""The nodes. Saved workflows hold their ids, the names of their inputs, and the order of their widgets."""

from .build import BuildTRTEngine
from .loader import TensorRTUNetLoader
from .vae_loader import TensorRTVAELoader

NODE_CLASS_MAPPINGS = {
    "BuildTRTEngine": BuildTRTEngine,
    "TensorRTUNetLoader": TensorRTUNetLoader,
    "TensorRTVAELoader": TensorRTVAELoader,
}
NODE_DISPLAY_NAME_MAPPINGS = {
    "BuildTRTEngine": "Build TRT Engine",
    "TensorRTUNetLoader": "TensorRT UNet Loader",
    "TensorRTVAELoader": "TensorRT VAE Loader",
}
