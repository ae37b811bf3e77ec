"""Paths as users give them."""

import os
from pathlib import Path

from .errors import BadCheckpoint


def as_typed(path: Path | str) -> Path:
    """Return a path without the quotes of Windows' "Copy as path", unless they are part of a name that exists."""
    typed = os.path.expanduser(path)
    return Path(typed if os.path.exists(typed) else os.path.expanduser(typed.strip().strip("\"'")))


def existing(path: Path | str, remedy: str = "Name a .safetensors file, or a diffusers folder.") -> Path:
    """Return a path that exists, or raise. The index of a diffusers folder stands for that folder."""
    if not (str(path).strip(" \"'") and os.path.exists(found := as_typed(path).absolute())):
        raise BadCheckpoint(f"There is nothing at {str(path)!r}. {remedy}")
    return found.parent if found.name.lower() == "model_index.json" else found


def config_folder(path: Path | str) -> Path:
    remedy = "Give --config a diffusers folder of the same architecture, or leave it out."
    if not ((found := existing(path, remedy)) / "unet" / "config.json").is_file():
        raise BadCheckpoint(f"There is no unet/config.json in {found}. {remedy}")
    return found
