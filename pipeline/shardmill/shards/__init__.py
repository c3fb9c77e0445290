"""Shards: their formats, their index, and reading them for training. Imports neither Ray nor Numba."""
