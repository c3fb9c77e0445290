"""The memory that curation's kernels work in."""

import threading
from typing import Any, NamedTuple

from numpy.typing import NDArray

from shardmill.texts import PADDING, Texts, sizes, untouched

USUAL_BYTES = 1 << 20  # of a document. Room for that is kept by each thread
_own = threading.local()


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
        Joined(untouched(2 * size + PADDING, "u1"), *arrays("u4", "u4", "u4")),
        Seen(slots, hashes, starts, lengths, counts, marks, suspects),
    )
