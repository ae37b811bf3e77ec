"""Reading a checkpoint's file, for any host. One that holds something else is named for what it is."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ..core.errors import BadCheckpoint, summary
from ..core.file_kinds import SAFETENSORS, require_weights

_ADAPTER = r"^lora_|[._]lora[._]|\.(lokr|hada)_w1"
_TEXT_ENCODER = r"^(text_model|encoder\.block|model\.layers\.\d+\.(self_attn|mlp|\w+layernorm))\."
_VAE = r"^(first_stage_model\.|vae\.)?(encoder|decoder)\."


def read_checkpoint(path: Path) -> dict[str, torch.Tensor]:
    """Return a file's tensors, mapped unless it is an old pickle. A pickle may hold no code."""
    require_weights(path)
    try:
        if path.suffix.lower() in SAFETENSORS:
            entries: Any = load_file(path)
        else:
            entries = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged pickle raises anything. PyTorch's own advice is to let it run its code.
        raise BadCheckpoint(f"{path.name} {_why_unread(error)}") from None
    if isinstance(entries, dict):
        inner = entries.get("state_dict", next(iter(entries.values())) if len(entries) == 1 else None)
        entries = inner if isinstance(inner, dict) else entries
    found = entries.items() if isinstance(entries, dict) else ()
    return {name: each for name, each in found if isinstance(name, str) and isinstance(each, torch.Tensor)}


def raise_the_cause(path: Path) -> None:
    """Raise if the files themselves show why a host has found no model in a checkpoint, or in a diffusers folder."""
    if path.is_file() and (kind := _other_model(list(read_checkpoint(path)))):
        raise BadCheckpoint(f"{path.name} is {kind}, and has no UNet or transformer. Name the diffusion model's file.")
    for file in sorted([*path.glob("*/*.safetensors"), *path.glob("*/*.bin")]):
        try:
            require_weights(file)
        except BadCheckpoint as error:
            raise BadCheckpoint(f"In {file.parent}, {error}") from None


def _why_unread(error: Exception) -> str:
    if isinstance(error, pickle.UnpicklingError) and "zipfile" in str(error):
        return "has the format from before PyTorch 1.6, which this PyTorch cannot load safely. Use .safetensors."
    if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
        return "holds more than weights, and loading it could run code. Use .safetensors."
    cause = f" ({summary(error)})" * isinstance(error, OSError | MemoryError)
    return f"cannot be loaded{cause}. If it is cut short or damaged, download it again."


def _other_model(names: list[str]) -> str | None:
    def share(pattern: str) -> float:
        return sum(bool(re.search(pattern, name)) for name in names) / len(names)

    if not names:
        return "a file without named tensors"
    if share(_ADAPTER) > 0.3:
        return "a LoRA"
    if share(_TEXT_ENCODER) > 0.9:
        return "a text encoder"
    return "a VAE" if share(_VAE) > 0.9 and share(r"decoder\.") else None
