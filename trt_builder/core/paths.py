"""Paths as users give them."""

from pathlib import Path

from .errors import BadCheckpoint


def as_typed(path: Path | str) -> Path:
    """Windows' "Copy as path" adds quotes."""
    return Path(str(path).strip().strip("\"'")).expanduser()


def existing(path: Path | str) -> Path:
    typed = str(path)
    for found in (Path(typed).expanduser(), as_typed(typed)) if typed.strip().strip("\"'").strip() else ():
        if found.exists():
            return found.absolute()
    raise BadCheckpoint(f"There is nothing at {typed!r}. Name a .safetensors file, or a diffusers folder.")
