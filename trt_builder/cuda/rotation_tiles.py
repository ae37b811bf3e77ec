"""The sizes that ConvRot's rotation shares between our kernels and Inductor's."""

SQUARE = 256
"""So many values are rotated at once."""


def warps_for(values: int) -> int:
    """Return the warps of a kernel that rounds so many values at once."""
    return min(max(values // (8 * SQUARE), 1), 16)
