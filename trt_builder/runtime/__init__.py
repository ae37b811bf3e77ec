"""Running a host's network on engines: choice, binding, dispatch and CUDA graphs."""
