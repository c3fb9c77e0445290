"""Finds the n-grams of evaluation items in a text."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.curation.kernels.shingles import Hashes, Numbers
from shardmill.curation.kernels.words import APOSTROPHE, Text
from shardmill.tokenizer.kernels.jit import helper, kernel, signed, u

BACKSLASH, BLANK, UNICODE = ord("\\"), ord(" "), ord("u")
SPACING = (ord("n"), ord("r"), ord("t"))
DIGITS = np.array([int(chr(at), 16) if chr(at) in "0123456789abcdefABCDEF" else -1 for at in range(256)])


@helper
def _write_character(text: Text, at: int, point: int) -> None:
    """One below 0x10000, as UTF-8."""
    if point < 0x80:
        text[at] = point
    elif point < 0x800:
        text[at], text[at + 1] = 0xC0 | point >> 6, 0x80 | point & 0x3F
    else:
        text[at], text[at + 1], text[at + 2] = 0xE0 | point >> 12, 0x80 | point >> 6 & 0x3F, 0x80 | point & 0x3F


@kernel
def undo_escapes(text: Text, bounds: Numbers) -> None:
    """In place. What an escape takes beyond its character is filled with apostrophes, which words pass over."""
    for document in range(len(bounds) - 1):
        start = stop = bounds[document + 1]
        for at in range(bounds[document], stop):
            if text[u(at)] == BACKSLASH:
                start = min(start, at)
            elif start < at:
                point = 0 if text[at] == UNICODE and at + 4 < stop else -1
                for digit in range(at + 1, at + 5 * (point == 0)):
                    point = point << 4 | signed(DIGITS[text[digit]])
                if point >= 0:
                    text[start : at + 5] = APOSTROPHE
                    _write_character(text, start, point)
                elif text[at] in SPACING:
                    text[at] = BLANK
                elif text[at] == APOSTROPHE:
                    text[start:at] = APOSTROPHE
                start = stop


class Grams(NamedTuple):
    """The distinct n-grams of some parts of items."""

    hashes: Hashes  # sorted, once for each part that has it
    owners: NDArray[np.int32]
    starts: NDArray[np.int32]  # by a hash's top bits: the first with those, and in the end their number
    shift: int


@kernel
def count_overlaps(found: Hashes, grams: Grams, met: NDArray[np.bool_], counts: Numbers, touched: Numbers) -> int:
    """Counts, for each part, its n-grams among one document's. Returns how many parts it has listed in `touched`.

    `met` has an entry for each of the parts' n-grams, and is left all false, as it was found.
    """
    listed = 0
    for marking in (True, False):
        for gram in found:
            top = gram >> u(grams.shift)
            for at in range(grams.starts[top], grams.starts[top + u(1)]):
                if grams.hashes[u(at)] != gram:
                    continue
                if met[u(at)] == marking:
                    break
                met[u(at)], part = marking, grams.owners[u(at)]
                if marking:
                    touched[listed] = part
                    listed += counts[part] == 0
                    counts[part] += 1
        if not listed:
            break
    return listed
