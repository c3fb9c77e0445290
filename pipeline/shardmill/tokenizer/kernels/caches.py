"""Two caches from text to tokens.

Both are direct-mapped: a newcomer replaces whatever has its slot. That bounds them, needs no probing, and keeps what is
common, since a common piece is soon back. Keys are compared in full, so a hash never decides an id.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.intrinsics import (
    VECTOR,
    copy_bits,
    copy_vector,
    lanes,
    prefetch,
    store_key,
    vectors_equal,
)
from shardmill.tokenizer.kernels.jit import inline, signed, u
from shardmill.tokenizer.kernels.merge import SHORT
from shardmill.tokenizer.kernels.strings import hash_bytes, same_bytes

AHEAD = 32  # how many pieces early a slot is asked of memory
RING = 64  # keys whose slots can be on their way from memory
SLOT = 2 * VECTOR  # bytes: a key, then tokens of which the last is their number
LONG_TOKENS = 64

# Row n keeps n bytes of a key. The last row, for longer pieces, keeps none, and no slot ever holds that key.
KEY_MASKS = np.array([[0xFF * (at < size <= VECTOR) for at in range(VECTOR)] for size in range(VECTOR + 2)], np.uint8)


class Caches(NamedTuple):
    """Token arrays have the narrowest type for the ids. The numbers of slots are powers of two, at most 2**24."""

    # Whole pieces of up to VECTOR bytes. A key is the inverted text, which UTF-8 keeps from having a zero byte,
    # then zeros. A key of zeros hashes to slot 0, which starts out filled with ones.
    pieces: NDArray[Any]
    # Pieces too large for those slots, such as rulers and deep indents, below SHORT bytes and LONG_TOKENS tokens.
    long_hashes: NDArray[np.uint64]
    long_texts: NDArray[np.uint8]  # SHORT bytes a slot, of which the last is the piece's size; and a VECTOR more
    long_tokens: NDArray[Any]  # LONG_TOKENS a slot, of which the last is their number
    key_masks: NDArray[np.uint8]
    keys: NDArray[np.uint8]  # RING vectors, and one more for a key that is used at once
    slots: NDArray[np.uint64]  # as many


@inline
def copy(target: NDArray[Any], to: int, source: NDArray[Any], at: int, count: int) -> None:
    """Copies whole vectors, so up to a VECTOR more than asked. The two types may differ."""
    for offset in range(0, count, max(lanes(target), lanes(source))):
        copy_vector(target, to + offset, source, at + offset)


@inline
def fetch_slot(caches: Caches, entry: int, text: NDArray[np.uint8], start: Any, size: Any) -> None:
    """Makes an entry of the keys and slots, and starts loading that slot."""
    width, mask = u(2 * lanes(caches.pieces)), min(u(size), u(VECTOR + 1)) * u(VECTOR)
    slot = store_key(caches.keys, entry * VECTOR, text, start, caches.key_masks, mask) >> u(32)
    slot &= u(len(caches.pieces)) - width
    caches.slots[u(entry)] = slot
    prefetch(caches.pieces, slot)


@inline
def holds(caches: Caches, entry: int) -> bool:
    return vectors_equal(caches.pieces, caches.slots[u(entry)], caches.keys, entry * VECTOR)


@inline
def recall(caches: Caches, entry: int, out: NDArray[Any], at: int) -> int:
    """Copies the tokens of an entry that the cache `holds`, and returns their number."""
    half, slot = u(lanes(caches.pieces)), caches.slots[u(entry)]
    tokens = caches.pieces[slot + half + half - u(1)]
    copy_vector(out, at, caches.pieces, slot + half)
    return signed(tokens)


@inline
def fetch_piece(text: NDArray[np.uint8], cuts: NDArray[np.uint32], piece: int, caches: Caches) -> None:
    start = u(cuts[u(piece)])
    fetch_slot(caches, piece & RING - 1, text, start, u(cuts[u(piece + 1)]) - start)


@inline
def recall_hits(
    text: NDArray[np.uint8],
    cuts: NDArray[np.uint32],
    first: int,
    stop: int,
    caches: Caches,
    out: NDArray[Any],
    count: int,
) -> tuple[int, int]:
    """Appends cached tokens until a piece misses. On its own, this loop keeps all that it needs in registers."""
    for piece in range(first, stop):
        if not holds(caches, piece & RING - 1):
            return piece, count
        count += recall(caches, piece & RING - 1, out, count)
        fetch_piece(text, cuts, piece + AHEAD, caches)
    return stop, count


@inline
def _long_slot(caches: Caches, digest: Any) -> int:
    return signed(digest >> u(40)) & len(caches.long_hashes) - 1


@inline
def recall_long(caches: Caches, text: NDArray[np.uint8], start: int, size: int, out: NDArray[Any], at: int) -> int:
    """Copies the piece's tokens and returns their number, which is zero if the cache lacks them."""
    digest = hash_bytes(text, start, size)
    slot = _long_slot(caches, digest)
    known = caches.long_hashes[slot] == digest and caches.long_texts[slot * SHORT + SHORT - 1] == size
    if not (known and same_bytes(caches.long_texts, slot * SHORT, text, start, size)):
        return 0
    tokens = signed(caches.long_tokens[slot * LONG_TOKENS + LONG_TOKENS - 1])
    copy(out, at, caches.long_tokens, slot * LONG_TOKENS, tokens)
    return tokens


@inline
def remember(
    caches: Caches, text: NDArray[np.uint8], start: int, size: int, out: NDArray[Any], at: int, tokens: int, long: bool
) -> None:
    """Keeps `out[at:at + tokens]` if it fits the first cache, or else the second, if `long` allows that."""
    half = lanes(caches.pieces)
    if size <= VECTOR and tokens < half:
        fetch_slot(caches, RING, text, start, size)
        slot = signed(caches.slots[RING])
        copy_bits(caches.pieces, slot, caches.keys, RING * VECTOR)
        copy_vector(caches.pieces, slot + half, out, at)
        caches.pieces[slot + 2 * half - 1] = tokens
    elif long and size < SHORT and tokens < LONG_TOKENS:
        digest = hash_bytes(text, start, size)
        slot = _long_slot(caches, digest)
        caches.long_hashes[slot] = digest
        copy(caches.long_texts, slot * SHORT, text, start, size)
        copy(caches.long_tokens, slot * LONG_TOKENS, out, at, tokens)
        caches.long_texts[slot * SHORT + SHORT - 1] = size
        caches.long_tokens[slot * LONG_TOKENS + LONG_TOKENS - 1] = tokens
