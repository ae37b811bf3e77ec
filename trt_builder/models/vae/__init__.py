"""VAEs: those of Stable Diffusion's layout, as each host has it, and the causal ones of video models."""
