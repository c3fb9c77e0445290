"""Hashing, comparing and looking up byte strings. Every text is readable for eight bytes past its end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.intrinsics import VECTOR, equal_bits, load_word, trailing_zeros
from shardmill.tokenizer.kernels.jit import helper, inline, kernel, signed, u
from shardmill.tokenizer.tables import Lexicon

UNTRIED, SEEN, KEPT, LOST = range(4)


@inline
def word_mask(size: int) -> Any:
    """Keeps the first `size` bytes of a word: none if that is below one, and all if it is above seven."""
    return ~u(0) if size >= 8 else (u(1) << u(8 * max(size, 0))) - u(1)


@inline
def mix(state: Any, word: Any) -> Any:
    state = (state ^ word) * u(0x9E3779B97F4A7C15)
    return (state ^ state >> u(32)) * u(0xD6E8FEB86659FD93)


@inline
def hash_bytes(text: NDArray[np.uint8], start: int, size: int) -> Any:
    state = u(size)
    for offset in range(0, size, 8):
        state = mix(state, load_word(text, start + offset) & word_mask(size - offset))
    return state


@inline
def same_bytes(left: NDArray[np.uint8], left_at: int, right: NDArray[np.uint8], right_at: int, size: int) -> bool:
    for offset in range(0, size, 8):
        if (load_word(left, left_at + offset) ^ load_word(right, right_at + offset)) & word_mask(size - offset):
            return False
    return True


@inline
def decode(text: NDArray[np.uint8], at: int) -> tuple[int, int]:
    """The code point at a place, and the place after it."""
    lead = signed(text[u(at)])
    if lead < 0x80:
        return lead, at + 1
    point = (lead & 0x1F) << 6 | signed(text[u(at + 1)]) & 0x3F
    if lead < 0xE0:
        return point, at + 2
    point = point << 6 | signed(text[u(at + 2)]) & 0x3F
    if lead < 0xF0:
        return point, at + 3
    return (point & 0x7FFF) << 6 | signed(text[u(at + 3)]) & 0x3F, at + 4


@inline
def _is_space(point: int) -> bool:
    if point < 0x1680:
        return 9 <= point <= 13 or point in (0x20, 0x85, 0xA0)
    return 0x2000 <= point <= 0x200A or point in (0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000)


@inline
def past_space(text: NDArray[np.uint8], at: int, stop: int) -> int:
    while at < stop and _is_space(decode(text, at)[0]):
        at = decode(text, at)[1]
    return at


@kernel
def take_in_space(
    text: NDArray[np.uint8],
    starts: NDArray[np.int64],
    stops: NDArray[np.int64],
    lowest: NDArray[np.int64],
    highest: NDArray[np.int64],
) -> None:
    """Widens each stretch over the white space beside it, within its limits and never into the one before it."""
    for at in range(len(starts)):
        for place in range(starts[at] - 1, max(lowest[at], stops[at - 1] if at else 0) - 1, -1):
            if text[place] & 0xC0 != 0x80:
                if not _is_space(decode(text, place)[0]):
                    break
                starts[at] = place
        stops[at] = past_space(text, stops[at], highest[at])


@helper
def longest_word(words: Lexicon, text: NDArray[np.uint8], start: int, stop: int) -> int:
    """The index of the longest word that `text[start:stop]` begins with, or -1."""
    low, high, found = 0, len(words.ids), -1
    for depth in range(stop - start):
        # The words from `low` to `high` all begin with the `depth` bytes seen so far, and are longer than that.
        byte = text[start + depth]
        low = _first_above(words, depth, low, high, byte - 1)
        high = _first_above(words, depth, low, high, signed(byte))
        if low == high:
            break
        if words.bounds[low + 1] - words.bounds[low] == depth + 1:
            found = low
            low += 1
    return found


@inline
def _first_above(words: Lexicon, depth: int, low: int, high: int, byte: Any) -> int:
    while low < high:
        middle = (low + high) // 2
        if words.text[words.bounds[middle] + depth] > byte:
            high = middle
        else:
            low = middle + 1
    return low


@kernel
def find_words(
    words: Lexicon,
    firsts: NDArray[np.uint8],
    openings: NDArray[np.bool_],
    text: NDArray[np.uint8],
    bounds: NDArray[np.int64],
    starts: NDArray[np.int64],
    found: NDArray[np.int64],
) -> int:
    """Finds the leftmost, longest words in each segment of `text`, and returns how many.

    `firsts`, unless it is empty, lists the bytes that words begin with. Nothing is read past the end of `text`.
    `openings[a << 8 | b]` says whether a word may begin where bytes a and b stand. `starts` and `found` receive each
    word's place and index; they hold one entry a byte.
    """
    count = 0
    for segment in range(len(bounds) - 1):
        at, stop = bounds[segment], bounds[segment + 1]
        while at < stop:
            candidates = u(len(firsts) == 0 or at + VECTOR > len(text))
            if not candidates:
                for byte in firsts:
                    candidates |= equal_bits(text, at, byte)
            at += trailing_zeros(candidates) if candidates else VECTOR
            if at >= stop or not candidates:
                continue
            opens = openings[u(text[u(at)]) << u(8) | u(text[u(min(at + 1, stop - 1))])]
            word = longest_word(words, text, at, stop) if opens else -1
            if word < 0:
                at += 1
                continue
            starts[count], found[count] = at, word
            count += 1
            at += words.bounds[word + 1] - words.bounds[word]
    return count


@inline
def _all_kept(text: NDArray[np.uint8], at: int, marks: NDArray[np.uint8]) -> bool:
    """Of eight bytes, which must be ASCII."""
    if load_word(text, at) & u(0x8080808080808080):
        return False
    seen = np.uint8(0)
    for offset in range(8):
        seen |= marks[text[u(at + offset)]] ^ np.uint8(KEPT)
    return bool(seen == 0)


@kernel
def count_marked(
    text: NDArray[np.uint8], bounds: NDArray[np.int64], marks: NDArray[np.uint8], counts: NDArray[np.int64]
) -> bool:
    """Counts each segment's characters whose entry in `marks` is LOST. Those that are UNTRIED become SEEN, and the
    result says whether there were any that are SEEN."""
    any_new = False
    for segment in range(len(bounds) - 1):
        at, stop, lost = bounds[segment], bounds[segment + 1], 0
        while at < stop:
            if at + 8 <= stop and _all_kept(text, at, marks):
                at += 8
                continue
            point, at = decode(text, at)
            if marks[u(point)] in (UNTRIED, SEEN):
                marks[u(point)], any_new = SEEN, True
            lost += marks[u(point)] == LOST
        counts[segment] = lost
    return any_new
