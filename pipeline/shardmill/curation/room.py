"""The memory that curation's kernels work in."""

import mmap
import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.texts import Texts, buffers, pooled, sizes

USUAL_BYTES = 1 << 20  # of a document. Room for that is kept by each thread
PADDING = 32
_own = threading.local()


def padded(texts: Texts) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """A copy of the bytes that kernels may read past the end of, and the texts' bounds there."""
    data, offsets = buffers(texts)
    text = pooled(offsets[-1] - offsets[0] + PADDING, np.uint8)
    text[:-PADDING], text[-PADDING:] = data[offsets[0] : offsets[-1]], 0
    return text, offsets - offsets[0]


def untouched(count: int, dtype: Any) -> NDArray[Any]:
    """Zeros, which take memory only where they are used."""
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE), dtype)


class Room(NamedTuple):
    words: Any
    joined: Any
    seen: Any

    @staticmethod
    def of(texts: Texts) -> "Room":
        if (longest := int(sizes(texts).max(initial=0))) > USUAL_BYTES:
            return _room(longest)
        if not hasattr(_own, "room"):
            _own.room = _room(USUAL_BYTES)
        return _own.room


def _room(size: int) -> Room:
    from shardmill.curation.kernels.repeats import MARKS_PER_GRAM, Joined, Seen
    from shardmill.curation.kernels.words import Words

    def arrays(*types: str) -> list[NDArray[Any]]:
        return [untouched(size + PADDING, dtype) for dtype in types]

    slots, marks = untouched(8 * (size + PADDING), "u4"), untouched(2 * MARKS_PER_GRAM * (size + PADDING), "u1")
    hashes, starts, lengths, counts, suspects = arrays("u8", "i8", "u4", "u4", "u4")
    return Room(
        Words(*arrays("u4", "u4", "u4", "u2")),
        Joined(untouched(2 * size + PADDING, "u1"), *arrays("u4", "u4")),
        Seen(slots, hashes, starts, lengths, counts, marks, suspects),
    )
