"""What `dedup_lines` and `dedup_substrings` compare, and which of its occurrences go."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.curation.kernels import passages as kernels
from shardmill.curation.kernels.passages import LEAST_GAP, SLOT, Passages
from shardmill.curation.kernels.shingles import LETTER_FACTOR, WORD_FACTOR
from shardmill.hashing import random_keys
from shardmill.texts import Texts, as_numpy, padded

Tables = Callable[[], Iterable[Any]]  # of key, check and address, in the documents' order. Each call starts again


def _room(count: int) -> Passages:
    return Passages._make(np.empty(count, kind) for kind in (np.uint64, np.uint64, np.int64, np.uint32, np.uint32))


class _Counts:
    """Of the documents that each hash is in. Its memory follows the distinct hashes, however common one is."""

    def __init__(self, expected: int) -> None:
        self._slots, self._filled = np.zeros(SLOT << expected.bit_length(), np.uint64), 0

    def __call__(self, table: Any, adds: bool) -> NDArray[np.int64]:
        """The count that each row found."""
        if adds and (needed := (self._filled + len(table)) * 4 // 3) >= len(self._slots) // SLOT:
            old, self._slots = self._slots, np.zeros(SLOT << needed.bit_length(), np.uint64)
            kernels.move_slots(old, self._slots)
        keys, checks, addresses = (as_numpy(table[name]) for name in ("key", "check", "address"))
        before = np.empty(len(table), np.int64)
        self._filled += kernels.count_documents(self._slots, keys, checks, addresses.view(np.uint64), adds, before)
        return before


@dataclass(frozen=True)
class Lines:
    max_documents: int

    def find(self, texts: Texts) -> Passages:
        text, bounds = padded(texts)
        room = _room(int(np.count_nonzero(text == ord("\n"))) + len(bounds))
        count = kernels.find_lines(text, bounds, room)
        return Passages._make(one[:count] for one in room)

    def repeated(self, tables: Tables, expected: int) -> Iterator[tuple[Any, NDArray[np.bool_]]]:
        counts = _Counts(expected)
        for table in tables():
            counts(table, adds=True)
        return ((table, counts(table, adds=False) > self.max_documents) for table in tables())


@dataclass(frozen=True)
class Substrings:
    """A window is as long as the shortest passage, so one that came before is itself a repeat that may go."""

    min_bytes: int

    def find(self, texts: Texts) -> Passages:
        text, bounds = padded(texts)
        added = random_keys(np.arange(512), "windows").reshape(256, 2)
        powers = np.array([pow(one, self.min_bytes - 1, 2**64) for one in (WORD_FACTOR, LETTER_FACTOR)], np.uint64)
        room = _room(3 * len(text) // LEAST_GAP + 4 * len(bounds))
        count = kernels.find_windows(text, bounds, self.min_bytes, np.hstack([added, added * powers]), room)
        return Passages._make(one[:count] for one in room)

    def repeated(self, tables: Tables, expected: int) -> Iterator[tuple[Any, NDArray[np.bool_]]]:
        counts = _Counts(expected)
        return ((table, counts(table, adds=True) > 0) for table in tables())
