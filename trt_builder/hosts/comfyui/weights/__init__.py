"""ComfyUI's weights and memory: leases, formats, INT8 copies and our share of VRAM."""
