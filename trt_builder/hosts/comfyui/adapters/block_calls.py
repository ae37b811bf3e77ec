"""The calls of a model that runs block by block: from their arguments to a shape, and back."""

import json
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....core.errors import BadProfile, UnsupportedModel
from ....core.host import Architecture
from ....core.profiles import USUAL_TOKENS, CallShape, Profile
from ....core.records import to_json
from ....core.tree_spec import from_tree_spec, tensor, tensors_in
from .describe_blocks import arguments_of, family_of

_PLAIN_TIMESTEP = {"timestep": tensor("batch", dtype="float32")}


def usual_call(architecture: Architecture, profile: Profile, reference_images: int = 0) -> CallShape:
    family, (side, span) = family_of(architecture), architecture.config["scale"]
    if family is None or family.example is None:
        raise UnsupportedModel(f"The blocks of {architecture.label} are found as it samples. Build it in ComfyUI.")
    arguments, call = arguments_of(architecture), profile.usual_call
    is_video = family.frames_in_batch or "frames" in family.example(arguments)["latent"]["tensor"][0]
    mistakes = {
        "makes no video. Leave frames at 1.": profile.frames.max > 1 and not is_video,
        f"takes 1 frame and then {span} at a time. Use {call.frames - (call.frames - 1) % span} frames.": (
            (call.frames - 1) % span
        ),
        f"takes sides that are multiples of {side}. Change width and height.": call.width % side or call.height % side,
        "takes no reference images. Leave reference_images at 0.": reference_images and not family.references,
    }
    if mistake := next((text for text, made in mistakes.items() if made), None):
        raise BadProfile(f"{architecture.label} {mistake}")
    extras = family.references(arguments, reference_images) if family.references and reference_images else {}
    unchanged = call.tokens == USUAL_TOKENS and family.usual_tokens in profile.prompt_tokens
    tokens = family.usual_tokens if unchanged else call.tokens
    return replace(call, batch=call.batch if family.guided else call.batch // 2, tokens=tokens, extras=_text(extras))


def shape_of(architecture: Architecture, given: dict[str, Any]) -> CallShape:
    """Return a call's shape, for names and reports. `given` has its arguments by name, the first as "latent"."""
    family, (side, span) = family_of(architecture), architecture.config["scale"]
    latent, prompt = tensors_in(given["latent"])[0], given.get("context")
    assert family is not None
    height, width = latent.shape[-2:] if latent.ndim > 3 else (1, latent.shape[-1])
    batch, frames = len(latent), (latent.shape[2] - 1) * span + 1 if latent.ndim == 5 else 1
    if family.frames_in_batch:
        frames = given.get(family.frames_in_batch) or 1
        batch = max(1, batch // frames)
    tokens = prompt.shape[1] if isinstance(prompt, Tensor) and prompt.ndim > 2 else 1
    return CallShape(batch, width * side, height * side, tokens, frames)


def meta_arguments(architecture: Architecture, shape: CallShape) -> dict[str, Any]:
    """Return the arguments of a call that is described, with tensors on the meta device."""
    family, (side, span) = family_of(architecture), architecture.config["scale"]
    assert family is not None
    lengths = {"batch": shape.batch * (shape.frames if family.frames_in_batch else 1), "tokens": shape.tokens}
    lengths |= {"height": shape.height // side, "width": shape.width // side, "frames": (shape.frames - 1) // span + 1}

    def empty(described: Any) -> Tensor:
        size, dtype = [lengths.get(axis, axis) for axis in described[0]], described[1] or architecture.dtype
        return torch.empty(size, dtype=getattr(torch, dtype), device="meta")

    example = family.example(arguments_of(architecture)) if family.example else {}
    tree = _PLAIN_TIMESTEP | example | json.loads(shape.extras or "{}")
    return {name: from_tree_spec(each, empty, lengths) for name, each in tree.items()}


def _text(extras: dict[str, Any]) -> str:
    return to_json(extras) if extras else ""
