"""Hashing, comparing and looking up byte strings. Every text is readable for eight bytes past its end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.intrinsics import VECTOR, equal_bits, load_word, trailing_zeros
from shardmill.tokenizer.kernels.jit import helper, inline, kernel, signed, u
from shardmill.tokenizer.tables import Lexicon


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

    `firsts`, unless it is empty, lists the bytes that words begin with. `text` is readable for a VECTOR past its end.
    `openings[a << 8 | b]` says whether a word may begin where bytes a and b stand. `starts` and `found` receive each
    word's place and index; they hold one entry a byte.
    """
    count = 0
    for segment in range(len(bounds) - 1):
        at, stop = bounds[segment], bounds[segment + 1]
        while at < stop:
            candidates = u(len(firsts) == 0)
            for byte in firsts:
                candidates |= equal_bits(text, at, byte)
            at += trailing_zeros(candidates) if candidates else VECTOR
            if at >= stop or not candidates:
                continue
            opens = openings[u(text[u(at)]) << u(8) | u(text[u(at + 1)])]
            word = longest_word(words, text, at, stop) if opens else -1
            if word < 0:
                at += 1
                continue
            starts[count], found[count] = at, word
            count += 1
            at += words.bounds[word + 1] - words.bounds[word]
    return count


@kernel
def find_marked(
    text: NDArray[np.uint8], bounds: NDArray[np.int64], marks: NDArray[np.uint8], found: NDArray[np.uint8]
) -> None:
    """For each segment of `text`, whether it holds a byte whose entry in `marks` is not zero."""
    for segment in range(len(bounds) - 1):
        seen = np.uint8(0)
        for at in range(bounds[segment], bounds[segment + 1]):
            seen |= marks[text[u(at)]]
        found[segment] = seen
