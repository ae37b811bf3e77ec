"""Paths as users give them."""

from pathlib import Path

from .errors import BadCheckpoint


def existing(path: Path | str) -> Path:
    """Windows' "Copy as path" adds quotes."""
    typed = str(path)
    for text in (typed, typed.strip().strip("\"'")):
        if text.strip() and (found := Path(text).expanduser()).exists():
            return found.absolute()
    raise BadCheckpoint(f"There is nothing at {typed!r}. Name a .safetensors file, or a diffusers folder.")
