"""Loads the pack as ComfyUI does, builds, and samples with and without the loader: PACK COMFYUI."""

import importlib
import importlib.util
import json
import sys
from pathlib import Path

folder, comfyui = map(Path, sys.argv[1:])
spec = importlib.util.spec_from_file_location("pack", folder / "__init__.py")
pack = sys.modules["pack"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(pack)
headless = importlib.import_module("pack.trt_builder.hosts.comfyui.headless")
headless.start(comfyui, cpu=True)

import torch  # noqa: E402
from pack.trt_builder.hosts.comfyui import checkpoints, sampling  # noqa: E402
from pack.trt_builder.models.accuracy import relative_error  # noqa: E402

checkpoints.write_checkpoint(
    file := folder.parent / "small.safetensors", checkpoints.CONFIGS["small"], torch.device("cpu")
)
nodes, prompt = pack.NODE_CLASS_MAPPINGS, checkpoints.seeded_conditioning(768, 1)
model, engine = nodes["BuildTRTEngine"]().build(headless.load_checkpoint(file), width=64, height=64, wait=True)
(fast,) = nodes["TensorRTUNetLoader"]().load(model, engine)
with torch.inference_mode():
    expected, actual = (sampling.sample(each, prompt, prompt, torch.zeros(1, 4, 8, 8), 2) for each in (model, fast))
report = fast.get_attachment("trt_builder").report
result = {"engine": engine, "error": relative_error(actual, expected), "plan_runs": report.plan_runs}
print(json.dumps(result | {"in_pytorch": list(report.pytorch)}))
