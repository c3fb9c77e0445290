"""Finds the lines, paragraphs and n-grams that a document repeats. Texts are compared in full, so no hash decides."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.curation.kernels.words import NEWLINE, Kinds, Text, Words, characters, stripped
from shardmill.tokenizer.kernels.intrinsics import VECTOR, bit_count, copy_vector, equal_bits, load_word, trailing_zeros
from shardmill.tokenizer.kernels.jit import helper, inline, signed, u
from shardmill.tokenizer.kernels.strings import hash_bytes, mix, same_bytes

MARKS_PER_GRAM = 16
OPENING = 12  # bytes
BUCKET_BITS = 8


class Seen(NamedTuple):
    """An open-addressed table of stretches of text. Each array has an entry for each byte of the longest, and more."""

    slots: NDArray[np.uint32]  # eight for each byte: an entry's number and one
    hashes: NDArray[np.uint64]
    starts: NDArray[np.int64]
    sizes: NDArray[np.uint32]
    counts: NDArray[np.uint32]
    marks: NDArray[np.uint8]  # twice MARKS_PER_GRAM for each byte: how many n-grams have that quick hash, up to 2
    suspects: NDArray[np.uint32]  # words


class Joined(NamedTuple):
    """A document's words end to end. For each word, and for their end, the arrays say what comes before it."""

    text: NDArray[np.uint8]
    bytes: NDArray[np.uint32]
    characters: NDArray[np.uint32]
    candidates: NDArray[np.uint32]  # the words at which a repeated n-gram can begin


@inline
def _emptied(table: NDArray[Any], least: int) -> int:
    """Clears a power of two of places, and returns the bits of a place's number."""
    bits = 2
    while 1 << bits < least:
        bits += 1
    for place in range(1 << bits):
        table[u(place)] = 0
    return bits


@inline
def _entry(seen: Seen, bits: int, text: Text, start: int, size: int, new: int) -> int:
    """The entry that has this stretch already, or else `new`, which it then fills."""
    digest = hash_bytes(text, start, size)
    slot = digest >> u(64 - bits)
    while seen.slots[slot]:
        old = u(seen.slots[slot] - 1)
        is_alike = seen.hashes[old] == digest and seen.sizes[old] == size
        if is_alike and same_bytes(text, seen.starts[old], text, start, size):
            return signed(old)
        slot = slot + u(1) & u((1 << bits) - 1)
    seen.slots[slot] = new + 1
    seen.hashes[u(new)], seen.starts[u(new)], seen.sizes[u(new)] = digest, start, size
    return new


@inline
def next_part(text: Text, at: int, stop: int, least: int) -> tuple[int, int]:
    """Where the next run of at least `least` newlines starts and ends; both are `stop` if there is none."""
    while at < stop:
        found = equal_bits(text, at, NEWLINE)
        at += trailing_zeros(found) if found else VECTOR
        if at >= stop or not found:
            continue
        end = at
        while end < stop and text[u(end)] == NEWLINE:
            end += 1
        if end - at >= least:
            return at, end
        at = end
    return stop, stop


@helper
def newlines(text: Text, start: int, stop: int) -> int:
    count = 0
    for at in range(start, stop, VECTOR):
        count += bit_count(equal_bits(text, at, NEWLINE) << u(64 - min(VECTOR, stop - at)))
    return count


@helper
def repeated_parts(
    text: Text, at: int, stop: int, least: int, with_blank: Any, kinds: Kinds, seen: Seen
) -> tuple[int, int, int]:
    """Of the parts between runs of `least` newlines: how many there are, how many repeat, and those's characters."""
    bits = _emptied(seen.slots, 4 * (newlines(text, at, stop) + 1))
    parts = repeats = repeated = 0
    while True:
        end, after = next_part(text, at, stop, least)
        if with_blank or stripped(text, at, end, kinds)[0] < end:
            if _entry(seen, bits, text, at, end - at, parts) != parts:
                repeats, repeated = repeats + 1, repeated + characters(text, at, end)
            parts += 1
        if end == stop:
            return parts, repeats, repeated
        at = after


@helper
def join_words(text: Text, first: int, words: Words, count: int, spaced: Any, joined: Joined) -> None:
    size = length = 0
    for word in range(count):
        joined.bytes[u(word)], joined.characters[u(word)] = size, length
        start, stop = first + words.starts[u(word)], first + words.stops[u(word)]
        for offset in range(0, stop - start, VECTOR):
            copy_vector(joined.text, size + offset, text, start + offset)
        joined.text[u(size + stop - start)] = 0x20
        size, length = size + stop - start + spaced, length + signed(words.lengths[u(word)])
    joined.bytes[u(count)], joined.characters[u(count)] = size, length


@inline
def _mark(seen: Seen, at: int, digest: Any, bits: int) -> None:
    mark = seen.hashes[u(at)] = digest >> u(64 - bits)
    seen.marks[mark] = min(2, seen.marks[mark] + 1)


@helper
def list_candidates(joined: Joined, count: int, n: int, seen: Seen) -> int:
    """For n-grams of at least `n` words: two are equal only if they are short, or open alike. Returns how many."""
    grams, listed = max(0, count - n + 1), 0
    bits = _emptied(seen.marks, MARKS_PER_GRAM * grams)
    for word in range(grams):
        start = joined.bytes[u(word)]
        head, tail = load_word(joined.text, start), load_word(joined.text, start + OPENING - 8)
        _mark(seen, word, mix(head * u(0xE7037ED1A0B428DB), tail), bits)
    for word in range(grams):
        joined.candidates[u(listed)] = word
        listed += (seen.marks[seen.hashes[u(word)]] > 1) | (joined.bytes[u(word + n)] < joined.bytes[u(word)] + OPENING)
    return listed


@inline
def _ends_hash(joined: Joined, word: Any, n: int) -> Any:
    """Of an n-gram's size and its first and last eight bytes. The high bits are good."""
    start, stop = signed(joined.bytes[u(word)]), signed(joined.bytes[u(word + n)])
    mask = ~u(0) >> u(8 * max(0, 8 - (stop - start)))
    head, tail = load_word(joined.text, start) & mask, load_word(joined.text, max(start, stop - 8)) & mask
    return (head + u(stop - start)) * u(0xE7037ED1A0B428DB) + tail * u(0x9E3779B97F4A7C15)


@helper
def _suspects(joined: Joined, count: int, candidates: int, n: int, seen: Seen) -> int:
    """Lists the candidates whose n-gram shares a hash of its ends with another. The others need no second look."""
    while candidates and joined.candidates[u(candidates - 1)] + n > count:
        candidates -= 1
    bits, listed = _emptied(seen.marks, MARKS_PER_GRAM * candidates), 0
    for at in range(candidates):
        _mark(seen, at, _ends_hash(joined, joined.candidates[u(at)], n), bits)
    for at in range(candidates):
        seen.suspects[u(listed)] = joined.candidates[u(at)]
        listed += seen.marks[seen.hashes[u(at)]] >> 1
    return listed


@inline
def _gram(seen: Seen, bits: int, joined: Joined, word: int, n: int) -> int:
    start = signed(joined.bytes[u(word)])
    return _entry(seen, bits, joined.text, start, signed(joined.bytes[u(word + n)]) - start, word)


@inline
def _length(joined: Joined, word: int, n: int) -> int:
    return signed(joined.characters[u(word + n)]) - signed(joined.characters[u(word)])


@helper
def top_gram_bound(joined: Joined, count: int, n: int, seen: Seen) -> int:
    """At least `top_gram`, and far quicker: the n-grams' characters are summed by a hash, and not by their text."""
    sums, most = seen.starts, 0
    _emptied(sums, 1 << BUCKET_BITS)
    for word in range(count - n + 1):
        sums[_ends_hash(joined, word, n) >> u(64 - BUCKET_BITS)] += _length(joined, word, n) + n - 1
    for bucket in range(1 << BUCKET_BITS):
        most = max(most, sums[bucket])
    return most


@helper
def top_gram(joined: Joined, count: int, n: int, seen: Seen) -> int:
    """The characters, with their spaces, of all occurrences of the commonest n-gram, which is the first of equals."""
    bits, best, most = _emptied(seen.slots, 2 * count), 0, 1
    for word in range(count - n + 1):
        seen.counts[u(word)] = 0
        first = _gram(seen, bits, joined, word, n)
        seen.counts[u(first)] += 1
        times = signed(seen.counts[u(first)])
        if times > most or (times == most and first < best):
            best, most = first, times
    return most * (_length(joined, best, n) + n - 1) if count >= n else 0


@helper
def repeated_grams(joined: Joined, count: int, candidates: int, n: int, seen: Seen) -> int:
    """The characters of n-grams that were seen before. After each, the search goes on past its end."""
    suspects = _suspects(joined, count, candidates, n, seen)
    bits, reached, repeated = _emptied(seen.slots, 4 * suspects), 0, 0
    for at in range(suspects):
        word = signed(seen.suspects[u(at)])
        if word >= reached and _gram(seen, bits, joined, word, n) != word:
            repeated, reached = repeated + _length(joined, word, n), word + n
    return repeated
