"""A byte-level BPE vocabulary as the arrays that the merge kernel reads. Built with NumPy, on the driver."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.pattern.syntax import Unsupported

ID_BITS = 21
RANK_BITS = 22
NO_RANK = (1 << RANK_BITS) - 1
UNBRIDGED = NO_RANK + 1  # two bytes that stand side by side in no token, so that no merge can join them
ABSENT = 0xFFFFFFFF  # in place of the id of a byte that the vocabulary lacks
PAIR_HASH = 0x9E3779B97F4A7C15
MAX_PAIR_SLOT_BITS = 24
MAX_EVICTIONS = 500


class Merges(NamedTuple):
    byte_ids: NDArray[np.uint32]
    byte_ranks: NDArray[np.uint32]  # first byte << 8 | second byte -> rank, NO_RANK or UNBRIDGED
    # A cuckoo table of (left id << ID_BITS | right id) << RANK_BITS | rank. A look-up reads two slots and never loops.
    pairs: NDArray[np.uint64]
    merged_ids: NDArray[np.uint32]  # rank -> id

    @property
    def lacks_bytes(self) -> bool:
        """Of those that UTF-8 can hold."""
        return bool(np.any(np.delete(self.byte_ids[:0xF5], [0xC0, 0xC1]) == ABSENT))


class Lexicon(NamedTuple):
    """Byte strings in sorted order, each with an id."""

    text: NDArray[np.uint8]
    bounds: NDArray[np.int64]
    ids: NDArray[np.uint32]


def lexicon(ids: Mapping[bytes, int]) -> Lexicon:
    words = sorted(ids)
    return Lexicon(
        np.frombuffer(bytearray(b"".join(words)), np.uint8),
        np.cumsum([0, *map(len, words)], dtype=np.int64),
        np.array([ids[word] for word in words], np.uint32),
    )


def _cuckoo(entries: NDArray[np.uint64]) -> NDArray[np.uint64]:
    vacant = np.uint64(2**64 - 1)  # reads as a pair with NO_RANK
    for bits in range(int(len(entries) * 2.2 + 2).bit_length(), MAX_PAIR_SLOT_BITS + 1):
        table = np.full(1 << bits, vacant)
        waiting, left = entries, np.full(len(entries), -1)
        for _ in range(MAX_EVICTIONS):
            hashes = (waiting >> np.uint64(RANK_BITS)) * np.uint64(PAIR_HASH)
            hashes = (hashes ^ hashes >> np.uint64(32)) * np.uint64(PAIR_HASH)
            first, second = ((hashes >> np.uint64(shift)).astype(np.int64) & len(table) - 1 for shift in (40, 16))
            slots = np.where(first == left, second, first)
            before = table[slots]
            table[slots] = waiting
            homeless = np.where(table[slots] == waiting, before, waiting)
            waiting, left = homeless[homeless != vacant], slots[homeless != vacant]
            if not len(waiting):
                return table
    raise Unsupported("it has too many merges")


def merge_tables(ids: Mapping[bytes, int], ranks: Mapping[tuple[int, int], int], merged_ids: Sequence[int]) -> Merges:
    """`ranks` orders the pairs of ids that merge, and `merged_ids` gives what each rank makes."""
    if max(ids.values(), default=0) >> ID_BITS or len(merged_ids) >= NO_RANK:
        raise Unsupported(f"it has more than {1 << ID_BITS:,} ids")
    byte_ids = [ids.get(bytes([byte]), ABSENT) for byte in range(256)]

    spelt = np.frombuffer(b"\xff".join(ids), np.uint8).astype(np.int64)
    byte_ranks = np.full(1 << 16, UNBRIDGED, np.uint32)
    for both in np.unique(spelt[:-1] << 8 | spelt[1:]).tolist():
        byte_ranks[both] = ranks.get((byte_ids[both >> 8], byte_ids[both & 0xFF]), NO_RANK)

    entries = [(left << ID_BITS | right) << RANK_BITS | rank for (left, right), rank in ranks.items()]
    pairs = _cuckoo(np.array(entries, np.uint64))
    return Merges(np.array(byte_ids, np.uint32), byte_ranks, pairs, np.array(merged_ids, np.uint32))
