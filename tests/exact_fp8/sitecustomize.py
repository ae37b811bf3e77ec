"""Triton's interpreter loses the carry when it rounds to FP8. This mends that, in build processes too."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_convert = interpreter._convert_float


def _exactly(values, source, target, rounding):
    if target == tl.float8e4nv:
        return torch.from_numpy(np.array(values)).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    if source == tl.float8e4nv and target == tl.float16:
        return torch.from_numpy(np.array(values)).view(torch.float8_e4m3fn).half().numpy()
    return _convert(values, source, target, rounding)


interpreter._convert_float = _exactly
