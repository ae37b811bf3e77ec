"""The inputs and outputs of each network of a pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core.profiles import PIXELS_PER_LATENT, USUAL_TOKENS, CallShape
from ...weights.seeded import seeded_tensor

Axes = dict[str, tuple[str | int, ...]]
"""By the name of a tensor, its shape. Open axes have names."""

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Network:
    folder: str
    module: Any
    call: Callable[..., Sequence[Tensor]]
    """From the inputs, in order, to the outputs."""
    inputs: Axes
    outputs: Axes
    vocabulary: int = 0

    def example(self, shape: CallShape, dtype: torch.dtype) -> dict[str, Tensor]:
        sizes = {"batch_size": shape.batch, "image_height": shape.height, "image_width": shape.width}
        sizes |= {"height": shape.height // PIXELS_PER_LATENT, "width": shape.width // PIXELS_PER_LATENT}
        sizes["sequence_length"] = min(shape.tokens, USUAL_TOKENS) if self.vocabulary else shape.tokens
        tensors = {}
        for seed, (name, axes) in enumerate(self.inputs.items()):
            size = tuple(axis if isinstance(axis, int) else sizes[axis] for axis in axes)
            if name == "input_ids":
                tensors[name] = torch.randint(self.vocabulary, size, generator=torch.Generator().manual_seed(seed))
            else:
                tensors[name] = torch.tensor(500.0) if name == "timestep" else seeded_tensor(size, dtype, _CPU, seed)
        return tensors


def unet(module: Any) -> Network:
    config = module.config
    inputs: Axes = {"sample": _latent(config.in_channels), "timestep": ()}
    inputs["encoder_hidden_states"] = "batch_size", "sequence_length", config.cross_attention_dim
    if config.addition_embed_type == "text_time":
        # The refiner takes a score in place of two sizes, and its pooled prompt is as wide as its prompt.
        width, each = config.projection_class_embeddings_input_dim, config.addition_time_embed_dim
        sizes = 5 if width == config.cross_attention_dim + 5 * each else 6
        pooled = width - sizes * each
        inputs |= {"text_embeds": ("batch_size", pooled), "time_ids": ("batch_size", sizes)}
    if config.time_cond_proj_dim:
        inputs["timestep_cond"] = "batch_size", config.time_cond_proj_dim

    def call(sample: Tensor, timestep: Tensor, prompt: Tensor, *rest: Tensor) -> Sequence[Tensor]:
        added = dict(zip(list(inputs)[3:], rest, strict=True))
        if "text_embeds" in added:  # diffusers joins it to a float32 tensor, and ONNX joins only equal types.
            added["text_embeds"] = added["text_embeds"].float()
        extra = {"timestep_cond": added.pop("timestep_cond", None), "added_cond_kwargs": added}
        return module(sample, timestep, prompt, **extra, return_dict=False)

    return Network("unet", module, call, inputs, {"out_sample": _latent(config.out_channels)})


def text_encoder(folder: str, module: Any) -> Network:
    config, projects = module.config, hasattr(module, "text_projection")
    states: tuple[str | int, ...] = "batch_size", "sequence_length", config.hidden_size
    pooled: Axes = {"text_embeds": ("batch_size", config.projection_dim)}
    outputs: Axes = {"last_hidden_state": states}
    outputs = pooled | outputs if projects else outputs | {"pooler_output": ("batch_size", config.hidden_size)}
    outputs |= {f"hidden_states.{index}": states for index in range(config.num_hidden_layers + 1)}

    def call(tokens: Tensor) -> Sequence[Tensor]:
        result = module(tokens, output_hidden_states=True)
        return result[0], result[1], *result.hidden_states

    return Network(folder, module, call, {"input_ids": ("batch_size", "sequence_length")}, outputs, config.vocab_size)


def vae(module: Any) -> list[Network]:
    config = module.config
    image = "batch_size", config.out_channels, "image_height", "image_width"

    def decode(latent: Tensor) -> Sequence[Tensor]:
        return module.decode(latent, return_dict=False)

    def encode(sample: Tensor) -> Sequence[Tensor]:
        return [module.encode(sample).latent_dist.parameters]

    moments: Axes = {"latent_parameters": _latent(2 * config.latent_channels)}
    return [
        Network("vae_decoder", module, decode, {"latent_sample": _latent(config.latent_channels)}, {"sample": image}),
        Network("vae_encoder", module, encode, {"sample": image}, moments),
    ]


def _latent(channels: int) -> tuple[str | int, ...]:
    return "batch_size", channels, "height", "width"
