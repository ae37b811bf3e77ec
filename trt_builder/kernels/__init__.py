"""Our own Triton kernels. Each does in one pass over memory what PyTorch does in several.

They take contiguous tensors with channels last, of fewer than 2**31 elements. Importing them needs Triton.
"""
