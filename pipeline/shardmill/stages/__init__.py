"""The stages of a job. Each pairs a function that workers run with the driver's side of it.

Workers import these modules, so none may import the config's schema, Ray or Numba at the top.
"""
