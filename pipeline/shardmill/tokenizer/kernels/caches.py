"""Two levels of cache from text to tokens. Keys are compared in full, so a hash never decides an id.

The first holds a short piece and its tokens in one cache line, and is read for every piece. It is direct-mapped: a
newcomer replaces whatever has its slot, which needs no probing, and a common piece is soon back. The second is a log of
all recent pieces, packed tightly, with a directory. It catches what the first has lost or cannot hold.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.intrinsics import (
    VECTOR,
    copy_bits,
    copy_vector,
    either,
    four_equal,
    key_hash,
    lanes,
    prefetch,
    store_four_hashes,
    store_key,
    vectors_equal,
)
from shardmill.tokenizer.kernels.jit import inline, kernel, signed, u
from shardmill.tokenizer.kernels.merge import SHORT
from shardmill.tokenizer.kernels.strings import hash_bytes, same_bytes

BATCH = 128  # pieces whose slots are asked of memory together, while the batch before them is read
RING = AHEAD = 2 * BATCH  # keys that are held, and pieces that are read past the last
SLOT = 2 * VECTOR  # bytes: a key, then tokens of which the last is their number
WAYS = 8  # entries of the directory that may hold a piece: one cache line
TAG_BITS = 16
LONGEST_RECORD = 5 * SHORT + 4 * VECTOR  # bytes, with what is written past its end
SAFE_BYTES = 1 << 16  # a record that is found stays whole until this much more is logged

# Row n keeps n bytes of a key. The last row, for longer pieces, keeps none, and no slot ever holds that key.
KEY_MASKS = np.array([[0xFF * (at < size <= VECTOR) for at in range(VECTOR)] for size in range(VECTOR + 2)], np.uint8)


class Caches(NamedTuple):
    """Token arrays have the narrowest type for the ids. The numbers of slots are powers of two, at most 2**24."""

    # Whole pieces of up to VECTOR bytes. A key is the inverted text, which UTF-8 keeps from having a zero byte,
    # then zeros. A key of zeros hashes to slot 0, which starts out filled with ones.
    pieces: NDArray[Any]
    # A ring of records, each at a multiple of four: a piece's size and number of tokens (both below SHORT), its text,
    # and its tokens. LONGEST_RECORD bytes follow the ring.
    log: NDArray[np.uint8]
    log_tokens: NDArray[Any]  # the same memory
    logged: NDArray[np.int64]  # one number: the bytes so far, counted from the ring's size
    directory: NDArray[np.uint64]  # `logged` at a record's start << TAG_BITS | some bits of its text's hash
    key_masks: NDArray[np.uint8]
    mask_places: NDArray[np.uint32]  # for each piece of a BATCH, where its row of those starts
    keys: NDArray[np.uint8]  # RING vectors, and one more for a key that is used at once
    slots: NDArray[np.uint64]  # as many


@inline
def copy(target: NDArray[Any], to: int, source: NDArray[Any], at: int, count: int) -> None:
    """Copies whole vectors, so up to a VECTOR more than asked. The two types may differ."""
    for offset in range(0, count, max(lanes(target), lanes(source))):
        copy_vector(target, to + offset, source, at + offset)


@inline
def _mask_place(size: Any) -> Any:
    return min(np.uint32(size), np.uint32(VECTOR + 1)) * np.uint32(VECTOR)


@inline
def _slot_mask(caches: Caches) -> Any:
    return u(len(caches.pieces) - 2 * lanes(caches.pieces))


@inline
def find_slot(caches: Caches, text: NDArray[np.uint8], start: Any, size: Any) -> None:
    """Makes the entry RING of the keys and slots."""
    store_key(caches.keys, RING * VECTOR, text, start, caches.key_masks, _mask_place(size))
    caches.slots[RING] = key_hash(caches.keys, RING * VECTOR) & _slot_mask(caches)


@inline
def holds(caches: Caches, entry: int) -> bool:
    return vectors_equal(caches.pieces, caches.slots[u(entry)], caches.keys, entry * VECTOR)


@inline
def _tokens_in(caches: Caches, slot: Any) -> int:
    return signed(caches.pieces[slot + u(2 * lanes(caches.pieces) - 1)])


@inline
def _copy_slot(caches: Caches, slot: Any, out: NDArray[Any], at: int) -> None:
    copy_vector(out, at, caches.pieces, slot + u(lanes(caches.pieces)))


@inline
def recall(caches: Caches, entry: int, out: NDArray[Any], at: int) -> int:
    """Copies the tokens of an entry that the cache `holds`, and returns their number."""
    slot = caches.slots[u(entry)]
    tokens = _tokens_in(caches, slot)
    _copy_slot(caches, slot, out, at)
    return tokens


@inline
def _recall_entries(caches: Caches, entry: int, stop: int, out: NDArray[Any], at: int) -> tuple[int, int]:
    """Four at a time, and the last few singly. Returns the first entry that misses, and where the tokens end."""
    slots = caches.slots
    while entry + 4 <= stop:
        a, b, c, d = slots[u(entry)], slots[u(entry + 1)], slots[u(entry + 2)], slots[u(entry + 3)]
        if not four_equal(caches.pieces, (a, b, c, d), caches.keys, entry * VECTOR):
            break
        second = at + _tokens_in(caches, a)
        third = second + _tokens_in(caches, b)
        fourth = third + _tokens_in(caches, c)
        end = fourth + _tokens_in(caches, d)
        _copy_slot(caches, a, out, at)
        _copy_slot(caches, b, out, second)
        _copy_slot(caches, c, out, third)
        _copy_slot(caches, d, out, fourth)
        entry, at = entry + 4, end
    while entry < stop and holds(caches, entry):
        at += recall(caches, entry, out, at)
        entry += 1
    return entry, at


@inline
def fetch_batch(text: NDArray[np.uint8], cuts: NDArray[np.uint32], first: int, caches: Caches) -> None:
    """As `find_slot` for each of BATCH pieces."""
    entry, keys, places = first & RING - 1, caches.keys, caches.mask_places
    for at in range(BATCH):
        places[u(at)] = _mask_place(cuts[u(first + at + 1)] - cuts[u(first + at)])
    for four in range(0, BATCH, 4):
        for at in range(four, four + 4):
            store_key(keys, (entry + at) * VECTOR, text, cuts[u(first + at)], caches.key_masks, places[u(at)])
        store_four_hashes(caches.slots, entry + four, keys, (entry + four) * VECTOR, _slot_mask(caches))
    # A prefetch waits while its address is translated. In a loop of their own, many wait together.
    for at in range(BATCH):
        prefetch(caches.pieces, caches.slots[u(entry + at)])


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
    """Appends cached tokens until a piece misses. It is to be given all pieces in turn, after `fetch_batch` for 0."""
    while first < stop:
        if first & BATCH - 1 == 0:
            fetch_batch(text, cuts, first + BATCH, caches)
        origin, last = first & -RING, min(stop, (first | BATCH - 1) + 1)
        entry, count = _recall_entries(caches, first - origin, last - origin, out, count)
        if origin + entry < last:
            return origin + entry, count
        first = last
    return stop, count


@inline
def remember(
    caches: Caches, text: NDArray[np.uint8], start: int, size: int, out: NDArray[Any], at: int, tokens: int
) -> None:
    """Keeps `out[at:at + tokens]` in the first level, if it fits."""
    half = lanes(caches.pieces)
    if size <= VECTOR and tokens < half:
        find_slot(caches, text, start, size)
        slot = signed(caches.slots[RING])
        copy_bits(caches.pieces, slot, caches.keys, RING * VECTOR)
        copy_vector(caches.pieces, slot + half, out, at)
        caches.pieces[slot + 2 * half - 1] = tokens


@kernel
def seed(caches: Caches, text: NDArray[np.uint8], bounds: NDArray[np.int64], ids: NDArray[Any]) -> None:
    """Keeps pieces that are one token each. `text` and `ids` are readable for a VECTOR past their ends."""
    for at in range(len(bounds) - 1):
        remember(caches, text, bounds[at], bounds[at + 1] - bounds[at], ids, at, 1)


@inline
def _first_way(caches: Caches, digest: Any) -> Any:
    return digest >> u(32) & u(len(caches.directory) - WAYS)


@inline
def _tag(digest: Any) -> Any:
    return digest >> u(TAG_BITS) & u((1 << TAG_BITS) - 1)


@inline
def _ring_size(caches: Caches) -> int:
    return len(caches.log) - LONGEST_RECORD


@inline
def _tokens_at(caches: Caches, record: int, size: int) -> int:
    return (record + 2 + size + 3 & -4) * lanes(caches.log_tokens) // VECTOR


# A search of the log has three steps. Each starts the load that the next needs, so many searches can wait together.


@inline
def piece_digest(text: NDArray[np.uint8], start: int, size: int) -> Any:
    return hash_bytes(text, start, min(size, SHORT))


@inline
def fetch_directory(caches: Caches, digest: Any) -> None:
    prefetch(caches.directory, _first_way(caches, digest))


@inline
def find_record(caches: Caches, digest: Any) -> int:
    """Where in the log the piece may be, or -1."""
    newest = 0
    for way in range(WAYS):
        entry = caches.directory[_first_way(caches, digest) + u(way)]
        newest = max(newest, either(entry & u((1 << TAG_BITS) - 1) == _tag(digest), signed(entry >> u(TAG_BITS)), 0))
    if newest < caches.logged[0] - _ring_size(caches) + SAFE_BYTES:
        return -1
    return newest & _ring_size(caches) - 1


@inline
def records(caches: Caches, record: int, text: NDArray[np.uint8], start: int, size: int) -> bool:
    return record >= 0 and caches.log[u(record)] == size and same_bytes(caches.log, record + 2, text, start, size)


@inline
def recall_record(caches: Caches, record: int, text: NDArray[np.uint8], start: int, out: NDArray[Any], at: int) -> int:
    """Copies the tokens of a piece that the log `records`, to the first level too, and returns their number."""
    size, tokens = signed(caches.log[u(record)]), signed(caches.log[u(record + 1)])
    copy(out, at, caches.log_tokens, _tokens_at(caches, record, size), tokens)
    remember(caches, text, start, size, caches.log_tokens, _tokens_at(caches, record, size), tokens)
    return tokens


@inline
def record_piece(
    caches: Caches, digest: Any, text: NDArray[np.uint8], start: int, size: int, out: NDArray[Any], at: int, tokens: int
) -> None:
    """Keeps `out[at:at + tokens]` in both levels, as far as it fits. In the directory it replaces the oldest."""
    remember(caches, text, start, size, out, at, tokens)
    if max(size, tokens) >= SHORT:
        return
    record = caches.logged[0] & _ring_size(caches) - 1
    caches.log[u(record)], caches.log[u(record + 1)] = size, tokens
    copy(caches.log, record + 2, text, start, size)
    copy(caches.log_tokens, _tokens_at(caches, record, size), out, at, tokens)
    first = oldest = signed(_first_way(caches, digest))
    for way in range(first + 1, first + WAYS):
        oldest = either(caches.directory[u(way)] < caches.directory[u(oldest)], way, oldest)
    caches.directory[u(oldest)] = u(caches.logged[0]) << u(TAG_BITS) | _tag(digest)
    stop = (_tokens_at(caches, record, size) + tokens) * VECTOR // lanes(caches.log_tokens)
    caches.logged[0] += stop - record + 3 & -4
