"""Kernels for attention. Only `operands` can be imported without Triton."""
