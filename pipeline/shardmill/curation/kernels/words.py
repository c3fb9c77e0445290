"""Characters, lines and words of valid UTF-8, as the filters see them. docs/curation.md says what a word is."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.curation.kernels.characters import COMBINING, DIGIT, LINE_BREAK, PARTS, SOLO, SPACE, WORD
from shardmill.tokenizer.kernels.intrinsics import VECTOR, equal_bits, letter_bits, trailing_zeros
from shardmill.tokenizer.kernels.jit import helper, inline, signed, u
from shardmill.tokenizer.kernels.strings import decode

Text = NDArray[np.uint8]  # readable for a VECTOR past its end
Kinds = NDArray[np.uint16]
DOT, DASH, NEWLINE, APOSTROPHE = ord("."), ord("-"), ord("\n"), ord("'")
COMMA, COLON, SLASH = ord(","), ord(":"), ord("/")
CURLY_APOSTROPHE, PLAIN_LETTER = ord("’"), ord("a")


class Words(NamedTuple):
    """Each array has an entry for each byte of the longest text, and one more."""

    starts: NDArray[np.uint32]
    stops: NDArray[np.uint32]
    lengths: NDArray[np.uint32]  # in characters
    kinds: NDArray[np.uint16]  # all that its characters have


@inline
def before(text: Text, at: int) -> int:
    """Where the character that ends at a place starts."""
    at -= 1
    while text[u(at)] & 0xC0 == 0x80:
        at -= 1
    return at


@inline
def kind_at(text: Text, at: int, stop: int, kinds: Kinds) -> int:
    return signed(kinds[u(decode(text, at)[0])]) if at < stop else SPACE


@helper
def characters(text: Text, start: int, stop: int) -> int:
    count = 0
    for at in range(start, stop):
        count += text[u(at)] & 0xC0 != 0x80
    return count


@helper
def stripped(text: Text, start: int, stop: int, kinds: Kinds) -> tuple[int, int]:
    while start < stop and kind_at(text, start, stop, kinds) & SPACE:
        start = decode(text, start)[1]
    while start < stop and kind_at(text, before(text, stop), stop, kinds) & SPACE:
        stop = before(text, stop)
    return start, stop


@helper
def next_line(text: Text, at: int, stop: int, kinds: Kinds) -> tuple[int, int]:
    """As `str.splitlines`: where the line from `at` ends, and where the next starts."""
    while at < stop:
        if 0x20 <= text[u(at)] < 0xC2:
            at += 1
            continue
        point, after = decode(text, at)
        if kinds[u(point)] & LINE_BREAK:
            return at, after + (point == 0x0D and after < stop and text[u(after)] == NEWLINE)
        at = after
    return stop, stop


@inline
def ends_with_dots(text: Text, start: int, stop: int) -> Any:
    return stop - start >= 3 and text[u(stop - 1)] == DOT and text[u(stop - 2)] == DOT and text[u(stop - 3)] == DOT


@inline
def _joint(text: Text, at: int, stop: int, kinds: Kinds) -> int:
    """The end of the marks from `at` through which a word goes on, or `at` if it does not."""
    mark = text[u(at)]
    if mark == COMMA or mark == COLON or mark == SLASH:  # noqa: SIM109
        return at + (kind_at(text, before(text, at), stop, kinds) & kind_at(text, at + 1, stop, kinds) & DIGIT != 0)
    if mark == DOT and text[u(at + 1)] == DOT:
        return at
    end = at
    while not kind_at(text, end, stop, kinds) & (SPACE | WORD | PARTS):
        end = decode(text, end)[1]
    return end if kind_at(text, end, stop, kinds) & (WORD | SOLO) == WORD else at


@inline
def _is_abbreviation(text: Text, start: int, at: int, stop: int, kinds: Kinds) -> Any:
    """Whether the word from `start` ends like `a` or `Mr`, and one full stop follows at `at`."""
    if at == stop or text[u(at)] != DOT or (at + 1 < stop and text[u(at + 1)] == DOT):
        return False
    if not 0x61 <= text[u(at - 1)] | 0x20 <= 0x7A:
        return False
    first = at - 1 - (at - 2 >= start and text[u(at - 1)] >= 0x61 and 0x41 <= text[u(at - 2)] <= 0x5A)
    return first == start or not kind_at(text, before(text, first), stop, kinds) & WORD


@inline
def _word(text: Text, start: int, at: int, stop: int, kinds: Kinds) -> tuple[int, int, int]:
    """For the word whose letters begin at `at`: its end, its bytes beyond one for each character, and its kinds."""
    seen = spare = 0
    joined = at
    while at < stop:
        point, after = decode(text, at)
        kind = signed(kinds[u(point)])
        if kind & (WORD | SOLO) != WORD and at >= joined:
            if kind & SPACE:
                return at, spare, seen
            joined = _joint(text, at, stop, kinds)
            if joined == at:
                break
        seen, spare, at = seen | kind, spare + after - at - 1, after
    return at + _is_abbreviation(text, start, at, stop, kinds), spare, seen


@inline
def _add_word(words: Words, count: int, start: int, stop: int, length: int, kind: int) -> int:
    words.starts[u(count)], words.stops[u(count)] = start, stop
    words.lengths[u(count)], words.kinds[u(count)] = length, kind
    return count + 1


@inline
def _plain_words(text: Text, first: int, at: int, kind: int, words: Words, count: int) -> tuple[int, int]:
    """Takes a vector's first words of ASCII letters that a blank follows. Returns the new `at` and `count`."""
    letters, blanks = letter_bits(text, at), equal_bits(text, at, 0x20) | equal_bits(text, at, NEWLINE)
    plain = trailing_zeros(~(letters | blanks))
    starts, stops = letters & ~(letters << u(1)), blanks & letters << u(1) & (u(1) << u(plain)) - u(1)
    while stops:
        start, stop = at - first + trailing_zeros(starts), at - first + trailing_zeros(stops)
        count = _add_word(words, count, start, stop, stop - start, kind)
        starts, stops = starts & starts - u(1), stops & stops - u(1)
    return at + trailing_zeros(starts | u(1) << u(plain)), count


@helper
def find_words(text: Text, first: int, stop: int, kinds: Kinds, words: Words) -> int:
    """Returns their number. Their places count from `first`."""
    count, at = 0, first
    while at < stop:
        if at + VECTOR < stop and text[u(at + 1)] < 0x80:
            at, count = _plain_words(text, first, at, signed(kinds[PLAIN_LETTER]), words, count)
        start = at
        point, at = decode(text, at)
        kind, spare = signed(kinds[u(point)]), at - start - 1
        if kind & SPACE:
            continue
        if kind & (WORD | SOLO) == WORD:
            at, spare, kind = _word(text, start, start, stop, kinds)
        elif kind & SOLO:
            while kind_at(text, at, stop, kinds) & COMBINING:
                after = decode(text, at)[1]
                spare, at = spare + after - at - 1, after
        elif point == DOT or point == DASH:  # noqa: SIM109
            while at < stop and text[u(at)] == point:
                at += 1
        elif (point == APOSTROPHE or point == CURLY_APOSTROPHE) and start > first:  # noqa: SIM109
            follows = kind_at(text, before(text, start), stop, kinds) & WORD
            if follows and kind_at(text, at, stop, kinds) & (WORD | SOLO) == WORD:
                at, more, kind = _word(text, start, at, stop, kinds)
                spare += more
        count = _add_word(words, count, start - first, at - first, at - start - spare, kind)
    return count
