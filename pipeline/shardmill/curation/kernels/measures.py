"""Counts what the Gopher and FineWeb rules ask about. Each kernel fills a row of `out` for each document."""

import numpy as np
from numpy.typing import NDArray

from shardmill.curation.kernels.characters import LETTER, REAL, SOLO, TERMINAL
from shardmill.curation.kernels.repeats import (
    Joined,
    Seen,
    join_words,
    list_candidates,
    newlines,
    next_part,
    repeated_grams,
    repeated_parts,
    top_gram,
    top_gram_bound,
)
from shardmill.curation.kernels.words import (
    DASH,
    DOT,
    Kinds,
    Text,
    Words,
    before,
    characters,
    ends_with_dots,
    find_words,
    kind_at,
    next_line,
    stripped,
)
from shardmill.tokenizer.kernels.jit import helper, kernel, signed, u
from shardmill.tokenizer.kernels.strings import decode, longest_word
from shardmill.tokenizer.tables import Lexicon

Numbers = NDArray[np.int64]
BULLET, ELLIPSIS, HASH = ord("•"), ord("…"), ord("#")


@helper
def _bullets_and_ellipses(text: Text, at: int, stop: int, kinds: Kinds) -> tuple[int, int, int]:
    """The number of lines, of those that start with a bullet, and of those that end with an ellipsis."""
    lines = bullets = ellipses = 0
    while at < stop:
        end, after = next_line(text, at, stop, kinds)
        first, last = stripped(text, at, end, kinds)
        if first < last:
            bullets += text[u(first)] == DASH or decode(text, first)[0] == BULLET
            ellipses += ends_with_dots(text, first, last) or decode(text, before(text, last))[0] == ELLIPSIS
        lines, at = lines + 1, after
    return lines, bullets, ellipses


@helper
def _symbols(text: Text, start: int, stop: int) -> tuple[int, int]:
    """The numbers of hashes and of ellipses."""
    hashes = ellipses = dots = 0
    for at in range(start, stop):
        hashes += text[u(at)] == HASH
        ellipses += (text[u(at)] == 0xE2) & (text[u(at + 1)] == 0x80) & (text[u(at + 2)] == 0xA6)
        dots += (text[u(at)] == DOT) & (text[u(at + 1)] == DOT) & (text[u(at + 2)] == DOT)
    at = start
    while dots and at + 3 <= stop:  # that count lets them overlap
        found = ends_with_dots(text, at, at + 3)
        ellipses, at = ellipses + found, at + 1 + 2 * found
    return hashes, ellipses


@kernel
def measure_quality(
    text: Text, bounds: Numbers, kinds: Kinds, stops: Lexicon, enough: int, met: Numbers, words: Words, out: Numbers
) -> None:
    """A row is as `rules.Quality`. Stop words are counted up to `enough`; `met` has a -1 for each of them."""
    for document in range(len(bounds) - 1):
        start, stop = bounds[document], bounds[document + 1]
        count = find_words(text, start, stop, kinds, words)
        real = length = alphabetic = stop_words = 0
        for word in range(count):
            is_real = words.kinds[u(word)] & REAL != 0
            real, length = real + is_real, length + is_real * signed(words.lengths[u(word)])
            alphabetic += words.kinds[u(word)] & LETTER != 0
        for word in range(count):
            if stop_words >= enough:
                break
            first, last = start + words.starts[u(word)], start + words.stops[u(word)]
            is_solo = words.kinds[u(word)] & SOLO != 0  # so that a stop word may take several
            found = longest_word(stops, text, first, stop if is_solo else last)
            if found >= 0 and stops.bounds[found + 1] - stops.bounds[found] >= last - first and met[found] != document:
                met[found], stop_words = document, stop_words + 1
        row = out[document]
        row[0], row[1], row[2], row[3], row[4] = count, real, length, alphabetic, stop_words
        row[5], row[6] = _symbols(text, start, stop)
        row[7], row[8], row[9] = _bullets_and_ellipses(text, start, stop, kinds)


@kernel
def measure_repeated_lines(text: Text, bounds: Numbers, kinds: Kinds, seen: Seen, out: Numbers) -> None:
    """A row is as `rules.RepeatedLines`."""
    for document in range(len(bounds) - 1):
        start, stop, row = bounds[document], bounds[document + 1], out[document]
        first, last = stripped(text, start, stop, kinds)
        row[0] = characters(text, start, stop)
        row[1], row[2], row[3] = repeated_parts(text, first, last, signed(2), np.bool_(True), kinds, seen)
        row[4], row[5], row[6] = repeated_parts(text, start, stop, signed(1), np.bool_(True), kinds, seen)


@helper
def _least(values: Numbers) -> int:
    least = values[0]
    for value in values:
        least = min(least, value)
    return least


@kernel
def measure_grams(
    text: Text,
    bounds: Numbers,
    kinds: Kinds,
    lengths: Numbers,
    tops: Numbers,
    repeats: Numbers,
    limits: NDArray[np.float64],
    words: Words,
    joined: Joined,
    seen: Seen,
    out: Numbers,
) -> None:
    """A row has `top_gram` for each n of `tops`, and then `repeated_grams` for each of `repeats`.

    Limits are shares of the `lengths`. Only the first measure that is over its limit is sure to be exact, and those
    after it are left as they are. So is the row of a document whose length is given as 0.
    """
    for document in range(len(lengths)):
        length, start, row, candidates = lengths[document], bounds[document], out[document], 0
        if length == 0:
            continue
        count = find_words(text, start, bounds[document + 1], kinds, words)
        join_words(text, start, words, count, np.bool_(False), joined)
        for at in range(len(limits)):
            if at < len(tops):
                row[at] = top_gram_bound(joined, count, tops[at], seen)
                if row[at] / length > limits[at]:
                    join_words(text, start, words, count, np.bool_(True), joined)
                    row[at] = top_gram(joined, count, tops[at], seen)
                    join_words(text, start, words, count, np.bool_(False), joined)
            else:
                if at == len(tops):
                    candidates = list_candidates(joined, count, _least(repeats), seen)
                row[at] = repeated_grams(joined, count, candidates, repeats[at - len(tops)], seen)
            if row[at] / length > limits[at]:
                break


@kernel
def measure_lines(
    text: Text, bounds: Numbers, kinds: Kinds, short: int, words: Words, seen: Seen, out: Numbers
) -> None:
    """A row is as `rules.Lines`."""
    for document in range(len(bounds) - 1):
        start, stop, row = bounds[document], bounds[document + 1], out[document]
        at, punctuated, shorts = start, 0, 0
        while at < stop:
            end, after = next_part(text, at, stop, 1)
            if stripped(text, at, end, kinds)[0] < end:
                punctuated += kind_at(text, before(text, end), end, kinds) & TERMINAL != 0
                shorts += characters(text, at, end) <= short
            at = after
        row[0], _, row[1] = repeated_parts(text, start, stop, signed(1), np.bool_(False), kinds, seen)
        row[2], row[3], row[4] = punctuated, shorts, newlines(text, start, stop)
        row[5], row[6] = characters(text, start, stop), find_words(text, start, stop, kinds, words)
