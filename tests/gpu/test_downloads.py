import pytest
import torch
from machine import DEVICE

from trt_builder.cuda import downloads


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.movedim(1, -1), lambda x: x[..., ::2], lambda x: x[:0]])
def test_a_download_has_the_values_and_the_layout_of_a_plain_one(view, monkeypatch):
    monkeypatch.setattr(downloads, "_STAGED_BYTES", 100)
    tensor, cpu = view(torch.randn(1, 3, 5, 7, 6, device=DEVICE)), torch.device("cpu")
    actual, expected = downloads.downloaded(tensor, cpu), tensor.to(cpu)
    assert torch.equal(actual, expected) and actual.stride() == expected.stride() and not actual.is_pinned()
