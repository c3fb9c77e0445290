"""Normalizes text by a table of characters, and marks the clusters for which one character alone does not decide."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.intrinsics import VECTOR, copy_vector, high_bits, trailing_zeros
from shardmill.tokenizer.kernels.jit import inline, kernel, signed, u
from shardmill.tokenizer.kernels.strings import decode

KEPT, JOINS = 0, 1  # entries; any other is (start in `images`) << SIZE_BITS | size, with a start above zero
SIZE_BITS = 8
NOT_PLAIN = 0x80


class Table(NamedTuple):
    entries: NDArray[np.uint32]  # by code point; the last stands for all later ones
    images: NDArray[np.uint8]
    plain: NDArray[np.uint8]  # by byte: the ASCII character that it becomes, or NOT_PLAIN
    keeps_ascii: bool
    joins_next: bool  # whether a character that joins the one before it may join the one after it too


@inline
def _entry(table: Table, text: NDArray[np.uint8], at: int) -> int:
    return signed(table.entries[u(min(decode(text, at)[0], len(table.entries) - 1))])


@inline
def _plain_run(table: Table, text: NDArray[np.uint8], start: int, stop: int, out: NDArray[np.uint8], size: int) -> int:
    """Rewrites ASCII characters that stay one each, and returns how many."""
    run = 0
    while table.keeps_ascii and start + run < stop:
        copy_vector(out, size + run, text, start + run)
        wide = high_bits(text, start + run)
        if wide:
            return min(run + trailing_zeros(wide), stop - start)
        run += VECTOR
    while start + run < stop and table.plain[text[u(start + run)]] != NOT_PLAIN:
        out[u(size + run)] = table.plain[text[u(start + run)]]
        run += 1
    return min(run, stop - start)


@inline
def _cluster_end(table: Table, text: NDArray[np.uint8], at: int, stop: int) -> int:
    bound = True
    while at < stop and (bound or _entry(table, text, at) == JOINS):
        bound = table.joins_next and _entry(table, text, at) == JOINS
        at = decode(text, at)[1]
    return at


@inline
def _append(out: NDArray[np.uint8], size: int, source: NDArray[np.uint8], start: int, count: int) -> int:
    for offset in range(0, count, VECTOR):
        copy_vector(out, size + offset, source, start + offset)
    return size + count


@kernel
def rewrite(
    table: Table, text: NDArray[np.uint8], bounds: NDArray[np.int64], out: NDArray[np.uint8], edges: NDArray[np.int64]
) -> int:
    """Rewrites each segment into `out`, and moves `bounds` with them. The arrays of bytes have a VECTOR to spare.

    Clusters are copied as they are. `edges` receives where each starts and stops in `out`; their number is returned.
    """
    at = size = count = 0
    for segment in range(1, len(bounds)):
        stop, last_at, last_size = bounds[segment], at, size
        while at < stop:
            if text[u(at)] < NOT_PLAIN and table.plain[text[u(at)]] != NOT_PLAIN:
                run = _plain_run(table, text, at, stop, out, size)
                at, size = at + run, size + run
                last_at, last_size = at - 1, size - 1
                continue
            entry, width = _entry(table, text, at), decode(text, at)[1] - at
            if entry == JOINS:
                at = _cluster_end(table, text, at, stop)
                size = _append(out, last_size, text, last_at, at - last_at)
                edges[count], edges[count + 1] = last_size, size
                count += 2
                continue
            last_at, last_size = at, size
            if entry == KEPT:
                size = _append(out, size, text, at, width)
            else:
                size = _append(out, size, table.images, entry >> SIZE_BITS, entry & (1 << SIZE_BITS) - 1)
            at += width
        bounds[segment] = size
    return count
