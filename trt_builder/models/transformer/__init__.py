"""Transformers and video models, which run block by block."""
