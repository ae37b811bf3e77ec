"""Makes two images from an exported folder with Optimum's pipelines, and nothing of TRT Builder."""

import sys
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import save_file

# The diffusers that Optimum needs scripts a function as it is imported, and PyTorch 2.16 has no TorchScript.
vars(torch.jit).setdefault("script", lambda function: function)
sys.modules["torchao"] = None  # That diffusers also fails to import beside the torchao of the other tests.
from optimum.onnxruntime import ORTPipelineForImage2Image, ORTPipelineForText2Image  # noqa: E402

folder = Path(sys.argv[1])


def render(kind, **task):
    common = {"prompt": "a cat", "num_inference_steps": 3, "guidance_scale": 3.0, "output_type": "pt"}
    pipeline = kind.from_pretrained(folder / "out")
    return pipeline(**common, **task, generator=torch.Generator().manual_seed(1)).images.contiguous()


drawn = render(ORTPipelineForText2Image, width=72, height=104)
redrawn = render(ORTPipelineForImage2Image, image=Image.open(folder / "start.png"), strength=0.7)
save_file({"drawn": drawn, "redrawn": redrawn}, folder / "images.safetensors")
