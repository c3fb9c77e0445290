"""The ids of several texts."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.texts import starts_of

NO_TOKEN = -1
BEFORE, INSTEAD, AFTER = range(3)
Marks = NDArray[np.int64]  # for each text, a row of those three tokens


class Encoded(NamedTuple):
    ids: NDArray[Any]
    ends: NDArray[np.int64]


def marks_for(count: int, begin: int = NO_TOKEN, end: int = NO_TOKEN) -> Marks:
    return np.tile(np.array([begin, NO_TOKEN, end], np.int64), (count, 1))


def marked(encoded: Encoded, marks: Marks) -> Encoded:
    """The encoder's kernel does this as it goes, which spares the copy."""
    (ids, ends), present = encoded, marks != NO_TOKEN
    lengths = np.diff(ends, prepend=0)
    if lengths[present[:, INSTEAD]].any():
        ids, lengths = ids[np.repeat(~present[:, INSTEAD], lengths)], lengths * ~present[:, INSTEAD]
    bounds = starts_of(lengths)
    places = np.stack([bounds[:-1], bounds[:-1], bounds[1:]], axis=1)
    return Encoded(np.insert(ids, places[present], marks[present]), np.cumsum(lengths + present.sum(axis=1)))
