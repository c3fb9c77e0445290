"""Counts distinct pieces in an open-addressed hash table."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.intrinsics import VECTOR, copy_vector, load_word, prefetch
from shardmill.tokenizer.kernels.jit import inline, kernel, signed, u
from shardmill.tokenizer.kernels.strings import hash_bytes, mix, same_bytes, word_mask

AHEAD = 64
INLINE = 16  # bytes that a slot's key holds
LOW, HIGH, COUNT, NUMBER = range(4)  # the words of a slot
WORDS = 4


class Table(NamedTuple):
    # WORDS for each of a power of two of slots; a count of zero marks a free one. A short piece's key is its inverted
    # text, which starts with no zero byte. A long one's is a hash that does, and its size; its text is compared too.
    slots: NDArray[np.uint64]
    text: NDArray[np.uint8]  # each distinct piece, in order of arrival
    bounds: NDArray[np.int64]  # one entry for two slots, and one more
    keys: NDArray[np.uint64]  # room for AHEAD slots


@inline
def _home(slots: NDArray[np.uint64], low: Any, high: Any) -> Any:
    return mix(low, high * u(0xA0761D6478BD642F)) >> u(28) & u(len(slots) - WORDS)


@kernel
def add_pieces(
    text: NDArray[np.uint8], cuts: NDArray[Any], weights: NDArray[np.int64], piece: int, table: Table, distinct: int
) -> tuple[int, int]:
    """Counts the pieces from `piece` on, each once or, if there are `weights`, that many times.

    Returns the next piece and the number of distinct ones, early if the table is half full. `text` is readable for a
    VECTOR past the last cut, and `table.text` has room for all of it and a VECTOR.
    """
    slots, keys = table.slots, table.keys
    while piece < len(cuts) - 1 and distinct + AHEAD < len(table.bounds):
        batch = min(AHEAD, len(cuts) - 1 - piece)
        for ahead in range(batch):
            start = signed(cuts[u(piece + ahead)])
            size = signed(cuts[u(piece + ahead + 1)]) - start
            low = ~load_word(text, start) & word_mask(size)
            high = ~load_word(text, start + 8) & word_mask(size - 8)
            if size > INLINE:
                low, high = hash_bytes(text, start, size) & ~u(0xFF), u(size)
            home = _home(slots, low, high)
            keys[u(ahead * WORDS + LOW)], keys[u(ahead * WORDS + HIGH)], keys[u(ahead * WORDS + NUMBER)] = (
                low,
                high,
                home,
            )
            prefetch(slots, home)
        for ahead in range(batch):
            low, high, at = keys[u(ahead * WORDS + LOW)], keys[u(ahead * WORDS + HIGH)], keys[u(ahead * WORDS + NUMBER)]
            start = signed(cuts[u(piece)])
            size = signed(cuts[u(piece + 1)]) - start
            while slots[at + u(COUNT)]:
                if (slots[at + u(LOW)] ^ low) | (slots[at + u(HIGH)] ^ high) == 0 and (
                    size <= INLINE or same_bytes(table.text, table.bounds[slots[at + u(NUMBER)]], text, start, size)
                ):
                    break
                at = at + u(WORDS) & u(len(slots) - 1)
            else:
                slots[at + u(LOW)], slots[at + u(HIGH)], slots[at + u(NUMBER)] = low, high, distinct
                for offset in range(0, size, VECTOR):
                    copy_vector(table.text, table.bounds[distinct] + offset, text, start + offset)
                table.bounds[distinct + 1] = table.bounds[distinct] + size
                distinct += 1
            slots[at + u(COUNT)] += u(weights[piece] if len(weights) else 1)
            piece += 1
    return piece, distinct


@kernel
def move_slots(old: NDArray[np.uint64], new: NDArray[np.uint64]) -> None:
    """Fills the larger, empty table `new`."""
    for slot in range(0, len(old), WORDS):
        if old[slot + COUNT]:
            at = _home(new, old[slot + LOW], old[slot + HIGH])
            while new[at + u(COUNT)]:
                at = at + u(WORDS) & u(len(new) - 1)
            copy_vector(new, at, old, slot)


@kernel
def read_slots(table: Table, counts: NDArray[np.int64], buckets: NDArray[np.uint8]) -> None:
    """Gives each distinct piece's count, and one byte of a hash of its text."""
    slots = table.slots
    for slot in range(0, len(slots), WORDS):
        if slots[slot + COUNT]:
            counts[slots[slot + NUMBER]] = slots[slot + COUNT]
            buckets[slots[slot + NUMBER]] = mix(slots[slot + HIGH], slots[slot + LOW] * u(0xE7037ED1A0B428DB)) >> u(56)
