"""Turns pieces into tokens through two caches, merging only what neither holds.

Both caches are direct-mapped: a newcomer replaces whatever has its slot. That bounds them, needs no probing, and keeps
what is common, since a common piece is soon back. Keys are compared in full, so a hash never decides an id.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.intrinsics import VECTOR, copy_vector, lanes, prefetch, store_key, vectors_equal
from shardmill.tokenizer.kernels.jit import helper, inline, kernel, signed, u
from shardmill.tokenizer.kernels.merge import SHORT, Workspace, byte_rank, merge_long, merge_short
from shardmill.tokenizer.kernels.strings import hash_bytes, longest_word, same_bytes
from shardmill.tokenizer.tables import ABSENT, UNBRIDGED, Lexicon, Merges

AHEAD = 32  # how many pieces early a slot is asked of memory
RING = 64
SLOT = 2 * VECTOR  # bytes: a key, then tokens of which the last is their number
RUN_TOKENS = 64
LEAST_CACHED_RUN = 16
SPARE_TOKENS = RUN_TOKENS

# Row n keeps n bytes of a key. The last row, for longer pieces, keeps none, and no slot ever holds that key.
KEY_MASKS = np.array([[0xFF * (at < size <= VECTOR) for at in range(VECTOR)] for size in range(VECTOR + 2)], np.uint8)


class Caches(NamedTuple):
    """Token arrays have the output's type. The numbers of slots are powers of two, at most 2**24."""

    # Whole pieces of up to VECTOR bytes. A key is the inverted text, which UTF-8 keeps from having a zero byte,
    # then zeros. A key of zeros hashes to slot 0, which starts out filled with ones.
    pieces: NDArray[Any]
    # Longer runs of bridged bytes, such as rulers and deep indents, up to SHORT bytes and RUN_TOKENS - 1 tokens.
    run_hashes: NDArray[np.uint64]
    run_texts: NDArray[np.uint8]  # SHORT bytes a slot, of which the last is the run's size; and a VECTOR more
    run_tokens: NDArray[Any]  # RUN_TOKENS a slot, of which the last is their number
    key_masks: NDArray[np.uint8]
    keys: NDArray[np.uint8]  # RING vectors, and one for a run
    slots: NDArray[np.uint64]  # as many


@inline
def _copy(target: NDArray[Any], to: int, source: NDArray[Any], at: int, count: int) -> None:
    """Copies whole vectors, so up to a VECTOR more than asked."""
    for offset in range(0, count, lanes(target)):
        copy_vector(target, to + offset, source, at + offset)


@inline
def _fetch_slot(text: NDArray[np.uint8], start: Any, size: Any, caches: Caches, entry: int) -> None:
    """Makes an entry of the keys and slots, and starts loading that slot."""
    width = u(2 * lanes(caches.pieces))
    digest = store_key(caches.keys, entry * VECTOR, text, start, caches.key_masks, min(size, u(VECTOR + 1)) * u(VECTOR))
    slot = digest >> u(32) & u(len(caches.pieces)) - width
    caches.slots[u(entry)] = slot
    prefetch(caches.pieces, slot)


@inline
def _fetch_piece(text: NDArray[np.uint8], cuts: NDArray[np.uint32], piece: int, caches: Caches) -> None:
    start = u(cuts[u(piece)])
    _fetch_slot(text, start, u(cuts[u(piece + 1)]) - start, caches, piece & RING - 1)


@inline
def _holds(caches: Caches, entry: int) -> bool:
    return vectors_equal(caches.pieces, caches.slots[u(entry)], caches.keys, entry * VECTOR)


@inline
def _recall(caches: Caches, entry: int, out: NDArray[Any], count: int) -> int:
    half, slot = u(lanes(out)), caches.slots[u(entry)]
    tokens = caches.pieces[slot + half + half - u(1)]
    copy_vector(out, count, caches.pieces, slot + half)
    return count + tokens


@inline
def _copy_hits(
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
        if not _holds(caches, piece & RING - 1):
            return piece, count
        count = _recall(caches, piece & RING - 1, out, count)
        _fetch_piece(text, cuts, piece + AHEAD, caches)
    return stop, count


@inline
def _remember(caches: Caches, entry: int, out: NDArray[Any], start: int, stop: int) -> None:
    half, slot = lanes(out), signed(caches.slots[entry])
    if stop - start < half:
        copy_vector(caches.pieces, slot, caches.keys, entry * VECTOR)
        copy_vector(caches.pieces, slot + half, out, start)
        caches.pieces[slot + 2 * half - 1] = stop - start


@helper
def _encode_run(
    text: NDArray[np.uint8],
    start: int,
    size: int,
    merges: Merges,
    caches: Caches,
    work: Workspace,
    out: NDArray[Any],
    count: int,
) -> int:
    if size < LEAST_CACHED_RUN:
        return merge_short(text, start, size, merges, work, out, count)
    if size >= SHORT:
        return merge_long(text, start, size, merges, work, out, count)
    digest = hash_bytes(text, start, size)
    slot = signed(digest >> u(40)) & len(caches.run_hashes) - 1
    key, value = slot * SHORT, slot * RUN_TOKENS
    known = caches.run_hashes[slot] == digest and caches.run_texts[key + SHORT - 1] == size
    if known and same_bytes(caches.run_texts, key, text, start, size):
        tokens = signed(caches.run_tokens[value + RUN_TOKENS - 1])
        _copy(out, count, caches.run_tokens, value, tokens)
        return count + tokens
    tokens = merge_short(text, start, size, merges, work, out, count) - count
    if tokens < RUN_TOKENS:
        caches.run_hashes[slot] = digest
        _copy(caches.run_texts, key, text, start, size)
        _copy(caches.run_tokens, value, out, count, tokens)
        caches.run_texts[key + SHORT - 1] = size
        caches.run_tokens[value + RUN_TOKENS - 1] = tokens
    return count + tokens


@helper
def _encode_piece(
    text: NDArray[np.uint8],
    start: int,
    stop: int,
    merges: Merges,
    wholes: Lexicon,
    caches: Caches,
    work: Workspace,
    out: NDArray[Any],
    count: int,
) -> int:
    if len(wholes.ids):
        word = longest_word(wholes, text, start, stop)
        if word >= 0 and wholes.bounds[word + 1] - wholes.bounds[word] == stop - start:
            out[count] = wholes.ids[word]
            return count + 1
    if len(work.known):  # tokenizers leaves out a byte that has no id, and lets its neighbours merge
        size = 0
        for at in range(start, stop):
            work.known[size] = text[at]
            size += merges.byte_ids[text[at]] != ABSENT
        text, start, stop = work.known, 0, size
    # No merge crosses an unbridged pair of bytes, so the runs between them are independent. Without `wholes`, a run
    # has the same tokens as a piece of the same bytes, and can share its cache: a new clause is made of old characters.
    shared = 0 if len(wholes.ids) else min(stop - start - 1, VECTOR)
    while start < stop:
        end = start + 1
        while end < stop and byte_rank(text, end - 1, merges) != UNBRIDGED:
            end += 1
        if end == start + 1:
            out[u(count)] = merges.byte_ids[text[u(start)]]
            count += 1
        elif end - start > shared:
            count = _encode_run(text, start, end - start, merges, caches, work, out, count)
        else:
            _fetch_slot(text, start, u(end - start), caches, RING)
            if _holds(caches, RING):
                count = _recall(caches, RING, out, count)
            else:
                before, count = count, _encode_run(text, start, end - start, merges, caches, work, out, count)
                _remember(caches, RING, out, before, count)
        start = end
    return count


@kernel
def encode_pieces(
    text: NDArray[np.uint8],
    cuts: NDArray[np.uint32],
    last_pieces: NDArray[np.int64],
    begin: int,
    end: int,
    merges: Merges,
    wholes: Lexicon,
    caches: Caches,
    work: Workspace,
    out: NDArray[Any],
    count: int,
    ends: NDArray[np.int64],
) -> int:
    """Appends documents' tokens to `out[:count]`, each between `begin` and `end` unless those are negative.

    Document i has the pieces before `last_pieces[i]`, and `ends[i]` receives where its tokens end. A piece in `wholes`
    is one token, whatever the merges say. `cuts` ends with AHEAD more copies of its last entry.
    `text` is readable for a VECTOR past that, and `out` has room for a
    token a byte, the separators and SPARE_TOKENS.
    """
    for piece in range(AHEAD):
        _fetch_piece(text, cuts, piece, caches)
    piece = 0
    for document in range(len(last_pieces)):
        if begin >= 0:
            out[count] = begin
            count += 1
        while True:
            piece, count = _copy_hits(text, cuts, piece, last_pieces[document], caches, out, count)
            if piece == last_pieces[document]:
                break
            start, stop = signed(cuts[piece]), signed(cuts[piece + 1])
            before, count = count, _encode_piece(text, start, stop, merges, wholes, caches, work, out, count)
            if stop - start <= VECTOR:
                _remember(caches, piece & RING - 1, out, before, count)
            _fetch_piece(text, cuts, piece + AHEAD, caches)
            piece += 1
        if end >= 0:
            out[count] = end
            count += 1
        ends[document] = count
    return count
