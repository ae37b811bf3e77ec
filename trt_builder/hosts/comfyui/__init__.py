"""ComfyUI. Its modules are imported inside functions, because the build process must set its arguments first."""
