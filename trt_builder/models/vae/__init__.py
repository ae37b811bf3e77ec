"""Stable Diffusion's VAE, as each host has it."""
