"""The two-layer network that the check of the set-up builds. It needs no tracer, and so works on WebUI's PyTorch."""

from . import convolutional
from .family import Block, UNetFamily

PROBE = UNetFamily(
    name="probe",
    blocks={
        "Conv2d": Block(convolutional.first_layer, path="conv_in"),
        "GroupNorm": Block(convolutional.last_norm, path="norm_out"),
    },
    parts=(convolutional.FIRST_LAYER, convolutional.LAST_NORM),
)
