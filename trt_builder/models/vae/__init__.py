"""VAEs: those of images, and the causal ones that take a video chunk by chunk."""
