"""Copies stretches from anywhere in memory into their order, widening them on the way."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.intrinsics import load_from
from shardmill.tokenizer.kernels.jit import kernel, u


@kernel
def gather(
    addresses: NDArray[np.int64],
    sizes: NDArray[np.int64],
    places: NDArray[np.int64],
    first: int,
    like: NDArray[Any],
    out: NDArray[Any],
) -> None:
    """Stretch i has `sizes[i]` elements like those of `like`, and belongs at `places[i]`. `out` starts at `first`."""
    for stretch in range(len(addresses)):
        place, address = places[stretch] - first, addresses[stretch]
        if place >= len(out):
            break
        for at in range(max(0, -place), min(sizes[stretch], len(out) - place)):
            out[u(place + at)] = load_from(address, at, like)
