"""The pieces that the first cache lacks, among some that adjoin."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.jit import inline, signed, u

WINDOW = 2048  # pieces; fewer, once the misses have TOGETHER bytes


class Window(NamedTuple):
    """Token arrays have the caches' type."""

    staged: NDArray[Any]  # a vector for each piece of the window
    # These have TOGETHER entries, one for each miss.
    starts: NDArray[np.int64]  # in the text
    stops: NDArray[np.int64]
    gaps: NDArray[np.int64]  # how many staged tokens come before it
    digests: NDArray[np.uint64]
    records: NDArray[np.int64]  # its place in the log, or -1
    ends: NDArray[np.int64]  # where it ends in the workspace
    # These are as long as the workspace's.
    tokens: NDArray[Any]  # each run's, from the place where it starts
    counts: NDArray[np.uint8]  # how many each run has there
    cached: NDArray[np.bool_]  # whether a run uses the pieces' cache
    scores: NDArray[np.float64]  # Unigram's best so far


@inline
def span(window: Window, miss: int) -> tuple[int, int]:
    return signed(window.starts[u(miss)]), signed(window.stops[u(miss)])
