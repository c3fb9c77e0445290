"""The Numba kernels. Importing any of these modules imports Numba."""
