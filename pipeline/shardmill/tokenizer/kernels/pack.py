"""Best fit: each piece goes into the fullest row that still has room for it."""

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.intrinsics import trailing_zeros
from shardmill.tokenizer.kernels.jit import kernel, u

Numbers = NDArray[np.int64]


@kernel
def best_fit(sizes: Numbers, tops: Numbers, occupied: NDArray[np.uint64], below: Numbers, rows: Numbers) -> int:
    """Gives each piece its row, in the order given, and returns the number of rows.

    The rows with equally much room form a stack. `tops` has a -1 for each amount up to a row's length, `occupied` a
    zero bit for each, and `below` and `rows` an entry for each piece.
    """
    count, length = 0, len(tops) - 1
    for piece in range(len(sizes)):
        word = sizes[piece] >> 6
        bits = occupied[word] >> u(sizes[piece] & 63) << u(sizes[piece] & 63)
        while not bits and word + 1 < len(occupied):
            word += 1
            bits = occupied[word]
        if bits:
            room = (word << 6) + trailing_zeros(bits)
            row = tops[room]
            tops[room] = below[row]
            occupied[word] ^= u(tops[room] < 0) << u(room & 63)
        else:
            room, row, count = length, count, count + 1
        rows[piece], room = row, room - sizes[piece]
        below[row], tops[room] = tops[room], row
        occupied[room >> 6] |= u(1) << u(room & 63)
    return count
