"""Reads shards for training. Imports neither Ray nor Numba."""
