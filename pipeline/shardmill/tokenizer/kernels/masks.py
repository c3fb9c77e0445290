"""Turns stretches of text into a loss mask."""

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.jit import kernel, signed, u

Numbers = NDArray[np.int64]


@kernel
def flag_untrained(
    ids: NDArray[np.uint32],
    ends: Numbers,
    sizes: NDArray[np.int32],
    edges: Numbers,
    firsts: Numbers,
    flag: int,
    holds: NDArray[np.bool_],
) -> None:
    """Adds `flag` to each id that overlaps no stretch which is trained on. `sizes` are the ids' bytes.

    Text i has the stretches between `edges[firsts[i]:firsts[i + 1] + 1]`, of which every second one is trained on.
    `holds[i]` says whether its tokens are as long as it is. If not, its flags mean nothing.
    """
    token = 0
    for text in range(len(ends)):
        stretch, last = firsts[text] + 1, firsts[text + 1]
        place = edges[stretch - 1]
        while token < ends[text]:
            while stretch < last and edges[u(stretch + 1)] <= max(place, edges[u(stretch)]):
                stretch += 2
            place += signed(sizes[ids[u(token)]])
            ids[u(token)] += flag * (stretch >= last or place <= edges[u(stretch)])
            token += 1
        holds[text] = place == edges[last]
