"""Adapters that describe ComfyUI's networks, catch their calls and hand those to the runtime."""
