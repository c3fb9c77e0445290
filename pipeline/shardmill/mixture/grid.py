"""A number for every document of a file, in little space.

Each document has a row, and a key that is a hash of that row. A draw takes ranges of keys and a unit is a range of
rows, so "which documents" and "how often" are constant on a few rectangles.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardmill.hashing import random_keys

KEYS = 1 << 62  # keys lie below this


def document_keys(rows: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
    return (random_keys(rows, "draw", seed) >> np.uint64(2)).astype(np.int64)


@dataclass(frozen=True, slots=True)
class Grid:
    """Bands start at their edges, and the last has no end. No two neighbours are equal, so equal grids compare so.

    A grid of zeros and ones is a set of documents.
    """

    row_edges: tuple[int, ...]
    key_edges: tuple[int, ...]
    values: tuple[tuple[int, ...], ...]  # [row band][key band]

    @classmethod
    def of(cls, row_edges: Any, key_edges: Any, values: Any) -> Self:
        table = np.array(values, np.int64)
        rows = np.append(True, (table[1:] != table[:-1]).any(axis=1))
        keys = np.append(True, (table[:, 1:] != table[:, :-1]).any(axis=0))
        return cls(
            tuple(np.array(row_edges)[rows].tolist()),
            tuple(np.array(key_edges)[keys].tolist()),
            tuple(map(tuple, table[rows][:, keys].tolist())),
        )

    @classmethod
    def of_keys(cls, ranges: Iterable[tuple[int, int]]) -> Self:
        """The documents whose keys lie in some ranges that do not overlap."""
        starts, stops = np.array(sorted(ranges), np.int64).reshape(-1, 2).T
        edges = np.unique([0, *starts, *stops[stops < KEYS]])
        return cls.of([0], edges, [np.searchsorted(starts, edges, "right") - np.searchsorted(stops, edges, "right")])

    @classmethod
    def of_rows(cls, edges: Sequence[int], values: Sequence[int]) -> Self:
        """`values[i]` from `edges[i]` on, and 0 before the first. Of equal edges the last counts."""
        starts = np.unique([0, *edges])
        return cls.of(starts, [0], np.array([0, *values])[np.searchsorted(edges, starts, "right"), None])

    def at(self, rows: Any, keys: Any) -> NDArray[np.int64]:
        bands = np.searchsorted(self.row_edges, rows, "right") - 1, np.searchsorted(self.key_edges, keys, "right") - 1
        return np.array(self.values)[bands]

    def _combined(self, other: "Grid", operation: Callable[[Any, Any], Any]) -> "Grid":
        rows, keys = np.union1d(self.row_edges, other.row_edges), np.union1d(self.key_edges, other.key_edges)
        return Grid.of(rows, keys, operation(self.at(rows[:, None], keys), other.at(rows[:, None], keys)))

    def __add__(self, other: "Grid") -> "Grid":
        return self._combined(other, np.add)

    def __mul__(self, other: "Grid") -> "Grid":
        """For sets, the documents in both."""
        return other if self == EVERYTHING else self._combined(other, np.multiply)

    def without(self, other: "Grid") -> "Grid":
        return self._combined(other, lambda own, others: own * (others == 0))

    def where(self, test: Callable[[NDArray[np.int64]], Any]) -> "Grid":
        """The set of documents whose number passes the test."""
        return Grid.of(self.row_edges, self.key_edges, test(np.array(self.values)))

    def __bool__(self) -> bool:
        return self != NOTHING

    @property
    def lowest_key(self) -> int:
        """Of a grid that is not all zeros."""
        return self.key_edges[int(np.array(self.values).any(axis=0).argmax())]

    def part(self, first: int, stop: int | None) -> "Grid":
        """For the rows from `first` to `stop`, which are then counted from 0."""
        edges = np.array([first, *(edge for edge in self.row_edges if first < edge and (stop is None or edge < stop))])
        return Grid.of(edges - first, self.key_edges, self.at(edges[:, None], self.key_edges))

    def placed(self, first: int, stop: int | None) -> "Grid":
        """The reverse of `part`, with zeros for the other rows."""
        moved = Grid.of([0, *np.add(self.row_edges[1:], first)], self.key_edges, self.values)
        return moved * (Grid.of_rows([first], [1]) if stop is None else Grid.of_rows([first, stop], [1, 0]))


NOTHING, EVERYTHING = (Grid((0,), (0,), ((value,),)) for value in (0, 1))
