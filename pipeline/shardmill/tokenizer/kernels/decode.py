"""Turns tokens back into bytes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.caches import copy
from shardmill.tokenizer.kernels.intrinsics import VECTOR, copy_vector
from shardmill.tokenizer.kernels.jit import kernel, signed, u


@kernel
def text_size(ids: NDArray[Any], starts: NDArray[np.uint32]) -> int:
    """Token i has the bytes from `starts[i]` to `starts[i + 1]`. An id past the last is taken for the last."""
    size = 0
    for token in ids:
        at = min(u(token), u(len(starts) - 2))
        size += signed(starts[at + u(1)] - starts[at])
    return size


@kernel
def write_texts(
    ids: NDArray[Any],
    bounds: NDArray[np.int64],
    starts: NDArray[np.uint32],
    spellings: NDArray[np.uint8],
    out: NDArray[np.uint8],
) -> None:
    """`bounds` divide the ids into texts, and then divide `out`. It and `spellings` have a VECTOR to spare."""
    size = first = 0
    for text in range(1, len(bounds)):
        for place in range(first, bounds[text]):
            at = min(u(ids[u(place)]), u(len(starts) - 2))
            count = signed(starts[at + u(1)] - starts[at])
            copy_vector(out, size, spellings, signed(starts[at]))
            if count > VECTOR:
                copy(out, size, spellings, signed(starts[at]), count)
            size += count
        first, bounds[text] = bounds[text], size
