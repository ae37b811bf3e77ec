"""Samples with gradients off but outside inference mode, and leaves all in globals: COMFYUI CHECKPOINT."""

import sys
from pathlib import Path

from trt_builder.hosts.comfyui import headless

headless.start(Path(sys.argv[1]), not headless.has_gpu())

import torch  # noqa: E402

from trt_builder.bench.fixtures import comfyui_sampling, comfyui_unets  # noqa: E402
from trt_builder.hosts.comfyui.adapters.model import with_engines  # noqa: E402
from trt_builder.runtime.selection import Preferences  # noqa: E402

torch.set_grad_enabled(False)
model = headless.load_checkpoint(Path(sys.argv[2]))
fast, prompt = with_engines(model, Preferences()), comfyui_unets.seeded_conditioning(768, 1)
comfyui_sampling.sample(fast, prompt, prompt, torch.zeros(1, 4, 8, 8), 2)
print(fast.get_attachment("trt_builder").report)
