"""What `warm_builds` loads once. One export fills the exporter's own caches."""

import gc

import onnxruntime  # noqa: F401
import torch
import torch._inductor.compile_fx
from diffusers import AutoencoderKL, UNet2DConditionModel  # noqa: F401

from trt_builder.compiler.onnx_export import trace


class Doubled(torch.nn.Module):
    def forward(self, *operands):
        return (2 * operands[0],)


trace(Doubled(), (torch.empty(3, 4),), [[0]])
gc.freeze()
