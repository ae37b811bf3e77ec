"""Paths as users give them."""

from pathlib import Path

from .errors import BadCheckpoint


def as_typed(path: Path | str) -> Path:
    return Path(_unquoted(str(path))).expanduser()


def existing(path: Path | str) -> Path:
    typed = str(path)
    for text in (typed, _unquoted(typed)):
        if text.strip() and (found := Path(text).expanduser()).exists():
            return found.absolute()
    raise BadCheckpoint(f"There is nothing at {typed!r}. Name a .safetensors file, or a diffusers folder.")


def _unquoted(text: str) -> str:
    """Windows' "Copy as path" adds quotes."""
    return text.strip().strip("\"'")
