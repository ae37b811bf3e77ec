"""Stable Diffusion's UNets, as each host has them."""
