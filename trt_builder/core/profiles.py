"""What an engine covers, in the user's units, and the shape of one network call."""

from collections.abc import Sequence
from dataclasses import dataclass

from .errors import BadProfile
from .records import optional

PIXELS_PER_LATENT = 8
MIN_SIDE, MAX_SIDE = 16, 8192
MAX_IMAGES = 64
USUAL_TOKENS, UNET_STEPS = 77, 30
MAX_TOKENS = 64 * USUAL_TOKENS
# Keeps the largest tensor of a CFG batch below 2**31 elements.
MAX_PIXELS = 24 * 1024 * 1024
MAX_FRAMES = 1024
MAX_VIDEO_PIXELS = 8 * MAX_PIXELS

Size = int | Sequence[int]


@dataclass(frozen=True)
class CallShape:
    """One call of the network: its batch (twice the images under CFG), size in pixels and prompt length."""

    batch: int
    width: int
    height: int
    tokens: int
    frames: int = optional(1)
    extras: str = optional("")
    """As JSON, the tree specs of further arguments that shape the blocks' inputs, such as reference images."""

    def __str__(self) -> str:
        if not self.width:  # Its network takes no image, and `extras` tell its size.
            return "this input"
        frames = f" with {self.frames} frames" * (self.frames > 1)
        return f"{self.width}x{self.height}{frames}" + f" and {self.tokens} tokens" * (self.tokens != USUAL_TOKENS)


@dataclass(frozen=True)
class Range:
    min: int
    opt: int
    max: int

    def __contains__(self, value: int) -> bool:
        return self.min <= value <= self.max

    def __str__(self) -> str:
        return str(self.opt) if self.min == self.max else f"{self.min}-{self.max}"


@dataclass(frozen=True)
class Profile:
    """Ranges of width and height in pixels, of images in a batch, of prompt length in tokens, and of frames."""

    width: Range
    height: Range
    batch_size: Range
    prompt_tokens: Range
    frames: Range = optional(Range(1, 1, 1))  # noqa: RUF009

    def __post_init__(self) -> None:
        _check("width", self.width, MIN_SIDE, MAX_SIDE, PIXELS_PER_LATENT)
        _check("height", self.height, MIN_SIDE, MAX_SIDE, PIXELS_PER_LATENT)
        _check("batch_size", self.batch_size, 1, MAX_IMAGES)
        _check("prompt_tokens", self.prompt_tokens, 1, MAX_TOKENS)
        _check("frames", self.frames, 1, MAX_FRAMES)
        if self.frames.max > 1 and self.pixels > MAX_VIDEO_PIXELS:
            raise BadProfile(
                f"{self.batch_size.max} x {self.frames.max} frames of {self.width.max}x{self.height.max} exceed the "
                f"limit of {MAX_VIDEO_PIXELS >> 20} frames of 1024x1024. Lower the largest size, frames or batch."
            )
        if self.pixels > MAX_PIXELS * self.frames.max:
            raise BadProfile(
                f"{self.batch_size.max} images of {self.width.max}x{self.height.max} exceed the limit of "
                f"{MAX_PIXELS >> 20} images of 1024x1024 in one batch. Lower the largest size or batch."
            )

    @classmethod
    def of(
        cls,
        width: Size,
        height: Size,
        batch_size: Size = 1,
        prompt_tokens: Size = (1, USUAL_TOKENS, MAX_TOKENS),
        frames: Size = 1,
    ) -> "Profile":
        """Make a profile. Each argument is one number or (min, opt, max)."""
        return cls(
            _range("width", width),
            _range("height", height),
            _range("batch_size", batch_size),
            _range("prompt_tokens", prompt_tokens),
            _range("frames", frames),
        )

    @classmethod
    def around(cls, call: CallShape) -> "Profile":
        """Return the static profile that covers `call`."""
        return cls.of(call.width, call.height, (call.batch + 1) // 2, frames=call.frames)

    @property
    def is_static(self) -> bool:
        return all(span.min == span.max for span in (self.width, self.height, self.batch_size, self.frames))

    @property
    def usual_size(self) -> "Profile":
        """The static profile of one image."""
        return Profile.of(self.width.opt, self.height.opt)

    @property
    def pixels(self) -> int:
        return self.width.max * self.height.max * self.batch_size.max * self.frames.max

    @property
    def smallest_call(self) -> CallShape:
        return CallShape(1, self.width.min, self.height.min, self.prompt_tokens.opt, self.frames.min)

    @property
    def usual_call(self) -> CallShape:
        return CallShape(
            2 * self.batch_size.opt, self.width.opt, self.height.opt, self.prompt_tokens.opt, self.frames.opt
        )

    @property
    def largest_call(self) -> CallShape:
        return CallShape(
            2 * self.batch_size.max, self.width.max, self.height.max, self.prompt_tokens.opt, self.frames.max
        )

    def covers(self, call: CallShape) -> bool:
        # Hosts split a batch as memory and prompts dictate, so every smaller one is covered too.
        return (
            1 <= call.batch <= 2 * self.batch_size.max
            and call.width in self.width
            and call.height in self.height
            and call.tokens in self.prompt_tokens
            and call.frames in self.frames
        )

    def __str__(self) -> str:
        frames = f", {self.frames} frames" * (self.frames.max > 1)
        return (
            f"{self.width} x {self.height} px{frames}, batch up to {self.batch_size.max}, {self.prompt_tokens} tokens"
        )


def _range(name: str, size: Size) -> Range:
    values = list(size) if isinstance(size, Sequence) else [size] * 3
    if len(values) != 3 or any(type(value) is not int for value in values):
        raise BadProfile(
            f"{name} is {size!r}. Give one whole number, or three: the smallest, the usual and the largest."
        )
    return Range(*values)


def _check(name: str, span: Range, low: int, high: int, step: int = 1) -> None:
    for field, value in ((name, span.opt), (f"min_{name}", span.min), (f"max_{name}", span.max)):
        if not low <= value <= high:
            raise BadProfile(f"{field} {value} is out of bounds. Choose a value from {low} to {high}.")
        if value % step:
            below = value - value % step
            raise BadProfile(f"{field} {value} is not a multiple of {step}. Use {below} or {below + step}.")
    if span.min > span.opt:
        raise BadProfile(f"min_{name} {span.min} is above {name} {span.opt}. Lower it, or raise {name}.")
    if span.max < span.opt:
        raise BadProfile(f"max_{name} {span.max} is below {name} {span.opt}. Raise it, or lower {name}.")
