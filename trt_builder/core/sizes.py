"""Sizes and ranges as people type them."""

import re
import unicodedata

from .errors import BadProfile
from .profiles import Profile

Span = tuple[int, int, int]

_TIMES = re.compile("[x*\N{MULTIPLICATION SIGN}\N{MULTIPLICATION X}\N{CYRILLIC SMALL LETTER HA}]|by")
_TO = re.compile("[-~\N{HYPHEN}-\N{HORIZONTAL BAR}\N{MINUS SIGN}]|\\.\\.\\.?|to")


def parse_profile(size: str, batch_size: str = "1") -> Profile:
    return Profile.of(*parse_size(size), parse_span("The batch size", batch_size))


def parse_size(text: str) -> tuple[Span, Span]:
    """Return width and height from "1024x768", "512-1024", "512-768 x 768-1024" or "512x768-1024x1536"."""
    plain = _plain(text)
    sides, corners = _TIMES.split(plain), [_TIMES.split(corner) for corner in _TO.split(plain)]
    if len(sides) > 2 and all(len(corner) == 2 for corner in corners):
        sides = ["-".join(side) for side in zip(*corners, strict=True)]
    spans = [span for side in sides if (span := _span(side))]
    if not len(spans) == len(sides) <= 2:
        raise BadProfile(f"The size {text!r:.60} is not understood. Type one like 1024x768, or a range like 512-1024.")
    return spans[0], spans[-1]


def parse_span(name: str, text: str) -> Span:
    """Return (min, usual, max) from "2", "1-4" or "1-2-4". Of two numbers, the first is the usual one too."""
    if span := _span(_plain(text)):
        return span
    raise BadProfile(f"{name} {text!r:.60} is not understood. Type a whole number, or a range like 1-4.")


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).lower().replace("px", "")


def _span(text: str) -> Span | None:
    words = [word.strip() for word in _TO.split(text)]
    if len(words) > 3 or not all(re.fullmatch("[0-9]{1,9}", word) for word in words):
        return None
    numbers = list(map(int, words))
    return numbers[0], numbers[len(numbers) == 3], numbers[-1]
