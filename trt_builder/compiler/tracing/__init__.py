"""The tracer, which turns one call of a host's block into an FX graph."""
