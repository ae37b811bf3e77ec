"""CUDA graphs, streams and the driver, and what differs between releases of PyTorch."""
