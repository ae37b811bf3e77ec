"""ComfyUI's sampler, and its ways to run a UNet without engines: the benchmark's baselines."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...cuda.graphs import capture, give_back_memory, own_stream
from .allocation_graph import end_node
from .wrappers import innermost


def device() -> torch.device:
    import comfy.model_management

    return comfy.model_management.get_torch_device()


def sample(
    model: Any,
    positive: Any,
    negative: Any,
    latent: Tensor,
    steps: int,
    cfg: float = 7.0,
    callback: Callable[..., None] | None = None,
    mask: Any = None,
) -> Tensor:
    """What KSampler does with Euler, the normal schedule and seed 1."""
    import comfy.sample

    noise = comfy.sample.prepare_noise(latent, 1)
    arguments = model, noise, steps, cfg, "euler", "normal", positive, negative, latent
    try:
        return comfy.sample.sample(*arguments, noise_mask=mask, callback=callback, disable_pbar=True, seed=1)
    finally:
        end_node()


def empty_latent(shapes: list[tuple[int, ...]]) -> Any:
    """With several shapes, it is that of a video with its sound."""
    if len(shapes) == 1:
        return torch.zeros(shapes[0])
    from comfy.nested_tensor import NestedTensor

    return NestedTensor([torch.zeros(shape) for shape in shapes])


def mask_of_later_frames(shapes: list[tuple[int, ...]]) -> Any:
    """A noise mask that keeps a video's first frame as it is."""
    mask = empty_latent(shapes) + 1
    (mask.unbind()[0] if mask.is_nested else mask)[:, :, 0] = 0
    return mask


def streams_of(latent: Any) -> Tensor:
    """A video's latent and its sound's as one tensor."""
    return torch.cat([stream.flatten() for stream in latent.unbind()]) if latent.is_nested else latent


def with_compile_node(model: Any) -> Any:
    from comfy_extras.nodes_torch_compile import TorchCompileModel

    return TorchCompileModel.execute(model, "inductor").args[0]


def in_cuda_graph(model: Any, compiled: bool) -> Any:
    """The host's own forward in one CUDA graph, eager or by `torch.compile` with channels last.

    It takes over `model`, and checks nothing but the weights' addresses, once an image.
    """
    clone = model.clone(disable_dynamic=True) if model.is_dynamic() else model.clone()
    network = clone.model.diffusion_model
    if compiled:
        network.to(memory_format=torch.channels_last)

    def eager(*inputs: Any) -> Tensor:
        return network._forward(*inputs, None, {})

    forward = torch.compile(eager, dynamic=False) if compiled else eager
    graphs: dict[Any, tuple[list[Any], Tensor, Callable[[], Any]]] = {}
    addresses: list[int] = []

    def start_image(executor: Any, *args: Any, **kwargs: Any) -> Any:
        if addresses != (now := [weight.data_ptr() for weight in network.parameters()]):
            graphs.clear()
            addresses[:] = now
        return executor(*args, **kwargs)

    def call(executor: Any, *args: Any, **kwargs: Any) -> Tensor:
        inputs, key = [tensor for tensor in args[:4] if tensor is not None], args[0].shape
        if key not in graphs:
            buffers = [None if tensor is None else tensor.clone() for tensor in args[:4]]
            with own_stream(args[0].device):
                output = forward(*buffers).contiguous()
            give_back_memory(args[0].device)
            graphs[key] = buffers, output, capture(lambda: output.copy_(forward(*buffers)), args[0].device)
        buffers, result, replay = graphs[key]
        for buffer, tensor in zip(buffers, inputs, strict=False):
            buffer.copy_(tensor)  # type: ignore[union-attr]
        replay()
        return result.clone()

    clone.add_wrapper("sampler_sample", start_image)
    clone.add_wrapper("diffusion_model", innermost(call))
    return clone
