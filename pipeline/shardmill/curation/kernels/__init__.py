"""Curation's hot loops. Importing any of them imports Numba."""
