"""`trt-builder bench`: full-size models with seeded weights, through ComfyUI's loader, our nodes and its sampler."""
