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


def test_a_decoder_that_fills_its_output_in_the_background_gives_what_it_would():
    def decode(latent, output_buffer):
        chunk = torch.empty_like(latent[:, :2], device=DEVICE)
        for at in range(0, output_buffer.shape[1], 2):
            output_buffer[:, at : at + 2].copy_(chunk.copy_(latent[:, at : at + 2]))  # The chunk is used again at once.
        output_buffer[:, -1] += output_buffer[:, -2]
        return output_buffer

    latent, buffer = torch.randn(3, 8, 200_000, dtype=torch.float16), torch.empty(3, 8, 200_000)
    assert downloads.filled_in_the_background(decode)(latent, output_buffer=buffer) is buffer
    assert torch.equal(buffer, decode(latent, torch.empty_like(buffer)))
