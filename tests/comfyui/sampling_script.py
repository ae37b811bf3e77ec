"""Samples with gradients off but outside inference mode, and leaves all in globals: COMFYUI CHECKPOINT."""

import sys
from pathlib import Path

from trt_builder.hosts.comfyui import headless

headless.start(Path(sys.argv[1]), not headless.has_gpu())

import torch  # noqa: E402

from trt_builder.hosts.comfyui import checkpoints, sampling  # noqa: E402
from trt_builder.hosts.comfyui.loader import with_engines  # noqa: E402
from trt_builder.runtime.choice import Preferences  # noqa: E402

torch.set_grad_enabled(False)
model = headless.load_checkpoint(Path(sys.argv[2]))
fast, prompt = with_engines(model, Preferences()), checkpoints.seeded_conditioning(768, 1)
sampling.sample(fast, prompt, prompt, torch.zeros(1, 4, 8, 8), 2)
print(fast.get_attachment("trt_builder").report)
