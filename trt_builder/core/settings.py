"""Numbers that users set in the environment."""

import os

from .errors import TRTBuilderError


def number(variable: str, default: int, least: int = 0) -> int:
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) >= least):
        raise TRTBuilderError(f"{variable} is {text!r:.40}. Set it to a whole number from {least} to 999999999.")
    return int(text)
