"""The switch "Speed up every workflow": loaders are put into each incoming prompt, and kept out of what is saved."""
