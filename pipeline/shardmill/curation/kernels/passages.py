"""Hashes lines, and windows of text, with 128 bits; and counts the documents that each hash is in."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.curation.kernels.shingles import LETTER_FACTOR, WORD_FACTOR, Hashes, Numbers, mixed
from shardmill.curation.kernels.words import NEWLINE, Text
from shardmill.tokenizer.kernels.intrinsics import VECTOR, equal_bits, load_word, prefetch, trailing_zeros
from shardmill.tokenizer.kernels.jit import inline, kernel, signed, u
from shardmill.tokenizer.kernels.strings import mix, word_mask

SPACE = 32
SAMPLED_BITS = 5  # one window in 32
LEAST_GAP = 8  # between two windows that are taken for the same reason
KEY, CHECK_AND_COUNT, LAST_ADDRESS, SLOT = range(4)  # a slot's words, and their number
AHEAD = 16


class Passages(NamedTuple):
    keys: Hashes
    checks: Hashes
    documents: Numbers
    starts: NDArray[np.uint32]
    stops: NDArray[np.uint32]


@inline
def _put(out: Passages, at: int, key: Any, check: Any, document: int, start: int, stop: int) -> None:
    out.keys[u(at)], out.checks[u(at)], out.documents[u(at)] = mixed(key), mixed(check), document
    out.starts[u(at)], out.stops[u(at)] = start, stop


@inline
def _line_end(text: Text, at: int, stop: int) -> int:
    while at < stop:
        feeds = equal_bits(text, at, NEWLINE)
        if feeds:
            return min(stop, at + trailing_zeros(feeds) + 1)
        at += VECTOR
    return stop


@kernel
def find_lines(text: Text, bounds: Numbers, out: Passages) -> int:
    """Those that are not blank. A line's hash leaves out the white space around it, and its stretch does not."""
    count = 0
    for document in range(len(bounds) - 1):
        first = start = bounds[document]
        while start < bounds[document + 1]:
            stop = _line_end(text, start, bounds[document + 1])
            low, high = start, stop
            while low < high and text[u(low)] <= SPACE:
                low += 1
            while low < high and text[u(high - 1)] <= SPACE:
                high -= 1
            key = check = u(high - low)
            for at in range(low, high, 8):
                word = load_word(text, at) & word_mask(high - at)
                key, check = mix(key, word), mixed(check + word) * u(LETTER_FACTOR)
            _put(out, count, key, check, document, start - first, stop - first)
            count, start = count + (low < high), stop
    return count


@kernel
def find_windows(text: Text, bounds: Numbers, size: int, terms: Hashes, out: Passages) -> int:
    """Those that their own hash picks, so that every copy of a passage gives the same ones; and those that begin or
    end a line, as passages mostly do. For each byte, `terms` has what it adds to the two hashes, and takes away."""
    count = 0
    for document in range(len(bounds) - 1):
        first, last = bounds[document], bounds[document + 1] - size
        key = check = u(0)
        for at in range(first, first + size - 1 if first <= last else first):
            key = key * u(WORD_FACTOR) + terms[text[u(at)], 0]
            check = check * u(LETTER_FACTOR) + terms[text[u(at)], 1]
        picked = begun = ended = first - LEAST_GAP
        before = NEWLINE
        for at in range(first, last + 1):
            new, old = text[u(at + size - 1)], text[u(at)]
            key, check = key * u(WORD_FACTOR) + terms[new, 0], check * u(LETTER_FACTOR) + terms[new, 1]
            is_picked, begins = key >> u(64 - SAMPLED_BITS) == 0, before == NEWLINE
            ends = (text[u(at + size)] == NEWLINE) | (at == last)
            if is_picked | begins | ends:
                is_picked, begins = is_picked and at >= picked + LEAST_GAP, begins and at >= begun + LEAST_GAP
                ends = ends and (at >= ended + LEAST_GAP or at == last)
                picked, begun, ended = at if is_picked else picked, at if begins else begun, at if ends else ended
                _put(out, count, key, check, document, at - first, at - first + size)
                count += is_picked | begins | ends
            key, check, before = key - terms[old, 2], check - terms[old, 3], signed(old)
    return count


@inline
def _slot(slots: Hashes, key: Any, check: Any) -> Any:
    """Of that hash, or else an empty one."""
    mask = u(len(slots) // SLOT - 1)
    place = key & mask
    while True:
        word = slots[place * u(SLOT) + u(CHECK_AND_COUNT)]
        if word == 0 or (slots[place * u(SLOT)] == key and word >> u(32) == check):
            return place * u(SLOT)
        place = place + u(1) & mask


@kernel
def count_documents(
    slots: Hashes, keys: Hashes, checks: NDArray[np.uint32], addresses: Hashes, adds: bool, before: Numbers
) -> int:
    """`before` gets the count that each row found. A document's rows adjoin. Returns how many slots it has filled."""
    filled, mask = 0, u(len(slots) // SLOT - 1)
    for row in range(len(keys)):
        prefetch(slots, (keys[min(row + AHEAD, len(keys) - 1)] & mask) * u(SLOT))
        at = _slot(slots, keys[row], u(checks[row]))
        count = before[row] = signed(slots[at + u(CHECK_AND_COUNT)] & u(0xFFFFFFFF))
        if adds and (count == 0 or slots[at + u(LAST_ADDRESS)] != addresses[row]):
            slots[at], slots[at + u(LAST_ADDRESS)] = keys[row], addresses[row]
            slots[at + u(CHECK_AND_COUNT)] = u(checks[row]) << u(32) | u(min(count + 1, 0xFFFFFFFF))
            filled += count == 0
    return filled


@kernel
def move_slots(old: Hashes, new: Hashes) -> None:
    for at in range(0, len(old), SLOT):
        if old[at + CHECK_AND_COUNT]:
            to = _slot(new, old[at], old[at + CHECK_AND_COUNT] >> u(32))
            for part in range(SLOT):
                new[to + u(part)] = old[at + part]
