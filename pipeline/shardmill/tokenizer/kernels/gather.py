"""Copies documents' tokens into their order in a shard, widening them on the way."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.jit import kernel, signed, u


@kernel
def gather_tokens(
    tokens: NDArray[Any],
    starts: NDArray[np.uint32],
    stops: NDArray[np.uint32],
    order: NDArray[np.uint32],
    skip: int,
    out: NDArray[Any],
) -> None:
    """Fills `out` with `tokens[starts[i]:stops[i]]` for each i of `order`, leaving out the first `skip`."""
    filled = 0
    for document in order:
        start = signed(starts[document]) + skip
        count = min(signed(stops[document]) - start, len(out) - filled)
        for at in range(count):
            out[u(filled + at)] = tokens[u(start + at)]
        filled, skip = filled + count, 0
        if filled == len(out):
            break
