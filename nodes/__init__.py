"""The nodes. Saved workflows hold their ids, the names of their inputs, and the order of their widgets."""

from .any_loader import TensorRTLoader
from .build import BuildTRTEngine
from .loader import TensorRTUNetLoader
from .switched import SWITCHED
from .vae_loader import TensorRTVAELoader

NODE_CLASS_MAPPINGS = {
    "BuildTRTEngine": BuildTRTEngine,
    "TensorRTUNetLoader": TensorRTUNetLoader,
    "TensorRTVAELoader": TensorRTVAELoader,
    "TensorRTLoader": TensorRTLoader,
    **SWITCHED,
}
NODE_DISPLAY_NAME_MAPPINGS = {
    "BuildTRTEngine": "Build TRT Engine",
    "TensorRTUNetLoader": "TensorRT UNet Loader",
    "TensorRTVAELoader": "TensorRT VAE Loader",
    "TensorRTLoader": "TensorRT Loader",
}
