"""What the benchmark asks of each transformer."""

from dataclasses import dataclass
from typing import Any

BESIDE, KEPT, KEYFRAME = "beside the latent", "as a frame that is kept", "as a keyframe"
REFERENCE = "as a reference to edit"


@dataclass(frozen=True)
class Request:
    size: tuple[int, int, int]
    """Width, height and frames."""
    prompt: tuple[int, int]
    """Tokens, and their width."""
    cfg: float = 1.0
    channels: int = 16
    scale: int = 8
    """Pixels to a latent's side."""
    span: float = 0
    """Frames to a latent's. With 0, the latent has no such axis."""
    sound: tuple[int, ...] = ()
    """A second latent, after the batch. Its open axis is given as minus its length for 24 frames."""
    vae: str = "flux"
    encoder: str | None = None
    """The stage that has the widths of its text encoder's language model."""
    start: str | None = None
    """How it takes a start image."""
    pads_prompts: bool = False
    """So a new prompt has the same length."""

    def latent_shapes(self, batch: int, width: int, height: int, frames: int) -> list[tuple[int, ...]]:
        over_time = [int((frames - 1) / self.span) + 1] if self.span else []
        image = batch, self.channels, *over_time, height // self.scale, width // self.scale
        sound = batch, *(size if size > 0 else max(2, -size * frames // 24) for size in self.sound)
        return [image, sound] if self.sound else [image]


REQUESTS = {
    "flux": Request((1024, 1024, 1), (256, 4096), pads_prompts=True),
    "sd35": Request((1024, 1024, 1), (154, 4096), cfg=4.5, pads_prompts=True),
    "wan": Request((832, 480, 33), (512, 4096), cfg=6.0, span=4, vae="wan21", encoder="umt5", pads_prompts=True),
    "wan14": Request((640, 640, 81), (512, 4096), span=4, vae="wan21", encoder="umt5", start=BESIDE, pads_prompts=True),
    "zimage": Request((1024, 1024, 1), (90, 2560), encoder="qwen3-4b"),
    "klein": Request(
        (1024, 1024, 1), (512, 7680), channels=128, scale=16, vae="flux2", encoder="qwen3-4b", pads_prompts=True
    ),
    "qwen": Request((1280, 1280, 1), (90, 3584), span=4, vae="wan21", start=REFERENCE),
    "qwen21": Request((1024, 1024, 1), (90, 4096), channels=64, scale=16, vae="qwen21-vae", encoder="qwen3-8b"),
    "krea2": Request((1024, 1024, 1), (90, 12 * 2560), span=4, vae="wan21", encoder="qwen3-4b"),
    "h3": Request(
        (864, 480, 124),
        (600, 5120),
        channels=24,
        scale=16,
        span=3.4,
        sound=(32, 2, -40),
        vae="h3-vae",
        encoder="qwen3-32b",
        start=KEYFRAME,
    ),
    "ltx2": Request(
        (768, 512, 97),
        (128, 2 * 3840),
        channels=128,
        scale=32,
        span=8,
        sound=(8, -25, 16),
        vae="ltx",
        encoder="gemma3-12b",
        start=KEPT,
    ),
}


def conditioning_for(start: str | None, shape: tuple[int, ...]) -> dict[str, Any]:
    """Return what the host's node for a start image adds to the prompts."""
    import torch

    from ..weights.seeded import seeded_tensor
    from .fixtures.comfyui_sampling import mask_of_later_frames

    if start not in (BESIDE, KEYFRAME, REFERENCE):
        return {}
    frames = seeded_tensor(shape, torch.float32, torch.device("cpu"))
    if start == REFERENCE:
        return {"reference_latents": [frames]}
    if start == KEYFRAME:
        return {"minimax_keyframes": [{"resolved_frame_index": 0, "latent": frames[:1, :, :1]}]}
    return {"concat_latent_image": frames, "concat_mask": mask_of_later_frames([(1, 1, *shape[2:])])}
