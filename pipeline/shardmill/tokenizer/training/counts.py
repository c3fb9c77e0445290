"""Counts of distinct pieces."""

from collections import Counter
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.texts import Texts, buffers, from_buffers, from_bytes, starts_of, take
from shardmill.tokenizer.kernels import count
from shardmill.tokenizer.kernels.intrinsics import VECTOR

FIRST_SLOTS = 1 << 16
ONCE = np.zeros(0, np.int64)


class Counts(NamedTuple):
    text: NDArray[np.uint8]
    bounds: NDArray[np.int64]  # from zero
    counts: NDArray[np.int64]

    @classmethod
    def of(cls, pieces: Texts, counts: Any) -> Self:
        data, offsets = buffers(pieces)
        return cls(data[offsets[0] : offsets[-1]], offsets - offsets[0], np.asarray(counts, np.int64))

    @classmethod
    def from_counter(cls, counter: Counter[bytes]) -> Self:
        return cls.of(from_bytes(list(counter)), list(counter.values()))

    @property
    def pieces(self) -> Texts:
        return from_buffers(self.text, self.bounds, pa.large_binary())

    def code_points(self) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """Of all pieces, which must be UTF-8, and the pieces' bounds among them."""
        points = np.frombuffer(self.text.tobytes().decode().encode("utf-32-le"), "<u4")
        return points, starts_of(self.text & 0xC0 != 0x80)[self.bounds]

    def characters(self) -> list[tuple[str, int]]:
        """With their counts: the most frequent first, and equals by code point."""
        points, bounds = self.code_points()
        totals = np.bincount(points, np.repeat(self.counts, np.diff(bounds))).astype(np.int64)
        return [(chr(point), int(totals[point])) for point in np.argsort(-totals, kind="stable") if totals[point]]

    def select(self, places: NDArray[Any]) -> Self:
        return self.of(take(self.pieces, places), self.counts[places])


class PieceCounter:
    def __init__(self) -> None:
        self._distinct = 0
        self._table = count.Table(
            np.zeros(FIRST_SLOTS * count.WORDS, np.uint64),
            np.empty(VECTOR, np.uint8),
            np.zeros(FIRST_SLOTS // 2 + 1, np.int64),
            np.empty(count.AHEAD * count.WORDS, np.uint64),
        )

    def add(self, text: NDArray[np.uint8], cuts: NDArray[Any], weights: NDArray[np.int64] = ONCE) -> None:
        """`text` is UTF-8, padded by a VECTOR, and no piece is empty."""
        used = int(self._table.bounds[self._distinct])
        if (needed := used + int(cuts[-1]) + VECTOR) > len(self._table.text):
            self._table = self._table._replace(text=_grown(self._table.text[:used], 2 * needed))
        piece = 0
        while True:
            piece, self._distinct = count.add_pieces(text, cuts, weights, piece, self._table, self._distinct)
            if piece == len(cuts) - 1:
                return
            slots = np.zeros(4 * len(self._table.slots), np.uint64)
            count.move_slots(self._table.slots, slots)
            bounds = _grown(self._table.bounds, len(slots) // count.WORDS // 2 + 1)
            self._table = self._table._replace(slots=slots, bounds=bounds)

    def add_counts(self, other: Counts) -> None:
        self.add(_grown(other.text, len(other.text) + VECTOR), other.bounds, other.counts)

    def result(self) -> tuple[Counts, NDArray[np.uint8]]:
        """The counts in order of arrival, and each piece's bucket: a byte that depends on its text alone."""
        counts, buckets = np.empty(self._distinct, np.int64), np.empty(self._distinct, np.uint8)
        count.read_slots(self._table, counts, buckets)
        bounds = self._table.bounds[: self._distinct + 1]
        return Counts(self._table.text[: bounds[-1]], bounds, counts), buckets


def _grown(array: NDArray[Any], size: int) -> NDArray[Any]:
    larger = np.empty(size, array.dtype)
    larger[: len(array)] = array
    return larger
