"""Samples a small Wan twice in the ComfyUI of COMFYUI_PATH, and prints what was built and what ran."""

import json

from trt_builder.hosts.comfyui import headless

headless.start(headless.find_comfyui(), not headless.has_gpu())

import torch  # noqa: E402
from machine import finish_builds  # noqa: E402
from small_models import WAN  # noqa: E402

from trt_builder.hosts.comfyui.adapters.model import with_engines  # noqa: E402
from trt_builder.runtime.selection import Preferences  # noqa: E402
from trt_builder.service import jobs  # noqa: E402

jobs.is_tunable = lambda spec: False
with torch.inference_mode():
    WAN.sample(fast := with_engines(WAN.load(), Preferences()))
    finish_builds()
    WAN.sample(fast)
report = fast.get_attachment("trt_builder").report
print(json.dumps({"builds": len(jobs.JOBS.all()), "on_plans": report.plan_runs > 0 and not report.reasons}))
