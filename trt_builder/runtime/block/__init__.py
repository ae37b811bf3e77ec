"""Running traced blocks: binding, guards, the first call's check, and the run itself."""
