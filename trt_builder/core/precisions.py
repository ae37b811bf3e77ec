"""The values of `precision`: what each may cost in accuracy, and what it asks of the card."""

from dataclasses import dataclass

DEFAULT_PRECISION = "default"


@dataclass(frozen=True)
class Precision:
    name: str
    call_limit: float
    """The relative error that a network call may have."""
    block_limit: float
    capability: tuple[int, int] = (0, 0)
    first_cards: str = ""
    """Those with that compute capability, as users know them."""
    needs_stored_weights: bool = False
    """The host must have rounded them, where else we make copies."""

    @property
    def is_lossy(self) -> bool:
        return self.name != DEFAULT_PRECISION

    def __str__(self) -> str:
        return self.name.upper()


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision(DEFAULT_PRECISION, 0.015, 0.015),
        # Rounding both sides of one product to three bits costs 0.04, and a feed-forward layer chains two.
        # The errors of SDXL's 70 transformer blocks add up to about three times that of one.
        Precision("fp8", 0.15, 0.08, (8, 9), "an RTX 40 series card"),
        # The worst block of a trained vision transformer is off by 0.018, and its output by 0.045.
        Precision("int8", 0.1, 0.04, (7, 5), "an RTX 20 series card", needs_stored_weights=True),
    )
}
