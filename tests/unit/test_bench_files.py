"""The benchmark's seeded files, which Forge Neo's runs use too."""

import sys

import torch
from torch.testing import assert_close

from trt_builder.bench.fixtures.quantised_files import in_scaled_fp8


def test_an_fp8_file_is_made_without_comfyui(monkeypatch):
    monkeypatch.setitem(sys.modules, "comfy.model_management", None)
    name, weight = "blocks.0.ffn.weight", torch.linspace(-2, 2, 64 * 64).view(64, 64)
    stored = in_scaled_fp8({name: weight})
    assert stored[name].dtype == torch.float8_e4m3fn
    assert_close(stored[name].float() * stored[f"{name}_scale"], weight, rtol=0.07, atol=1e-4)
