"""Running UNets, whose parts are cut by hand: as one CUDA graph, or block by block."""
