"""Numbers and flags that users set in the environment."""

import os
from configparser import ConfigParser

from .errors import TRTBuilderError


def number(variable: str, default: int, least: int = 0) -> int:
    text = _text_of(variable)
    if not text:
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) >= least):
        raise TRTBuilderError(f"{variable} is {text!r:.40}. Set it to a whole number from {least} to 999999999.")
    return int(text)


def flag(variable: str) -> bool | None:
    """Return None if it is not set."""
    text = _text_of(variable)
    if text and text.lower() not in ConfigParser.BOOLEAN_STATES:
        raise TRTBuilderError(f"{variable} is {text!r:.40}. Set it to 1 or 0.")
    return ConfigParser.BOOLEAN_STATES.get(text.lower())


def _text_of(variable: str) -> str:
    """Return a value without the quotes that cmd's `set` and Docker's env files leave around it."""
    return os.environ.get(variable, "").strip(" \t\r\n'\"")
