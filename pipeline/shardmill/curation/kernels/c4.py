"""C4's rules, which drop lines as well as documents."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.curation.kernels.characters import DIGIT, PUNCTUATION, SPACE, TERMINAL, WORD
from shardmill.curation.kernels.words import (
    NEWLINE,
    Kinds,
    Text,
    Words,
    before,
    ends_with_dots,
    find_words,
    kind_at,
    next_line,
    stripped,
)
from shardmill.tokenizer.kernels.jit import helper, inline, kernel, signed, u
from shardmill.tokenizer.kernels.strings import decode, longest_word
from shardmill.tokenizer.tables import Lexicon

# What a phrase does to its line or document. Of several, the least counts.
LOREM_IPSUM, JAVASCRIPT, CURLY_BRACKET, POLICY, NO_PHRASE = range(5)
KEPT, TOO_FEW_SENTENCES = NO_PHRASE, 5
OPENING, CLOSING = ord("["), ord("]")


class LineRules(NamedTuple):
    max_word_length: int
    min_words: int
    min_sentences: int
    removes_citations: bool
    citations: Lexicon  # besides numbers in brackets
    endings: NDArray[np.bool_]  # by code point: whether a line may end with it
    allows_dots: bool
    phrases: Lexicon  # in lower case, each with what it does
    openings: NDArray[np.bool_]  # first byte << 8 | second byte: whether a phrase may begin so


@inline
def _spaced_words(text: Text, at: int, stop: int, kinds: Kinds) -> tuple[int, int]:
    """As `str.split` gives them: their number, and the longest's length."""
    count = length = longest = 0
    while at < stop:
        point, at = decode(text, at)
        length = (length + 1) * (kinds[u(point)] & SPACE == 0)
        count, longest = count + (length == 1), max(longest, length)
    return count, longest


@inline
def _past_citation(text: Text, at: int, stop: int, kinds: Kinds, citations: Lexicon) -> int:
    end = at + 1
    while kind_at(text, end, stop, kinds) & DIGIT:
        end = decode(text, end)[1]
    if end < stop and text[u(end)] == CLOSING:
        return end + 1
    found = longest_word(citations, text, at, stop)
    return at if found < 0 else at + citations.bounds[found + 1] - citations.bounds[found]


@inline
def _append(text: Text, at: int, stop: int, kinds: Kinds, rules: LineRules, out: Text, size: int) -> int:
    while at < stop:
        if text[u(at)] == OPENING and rules.removes_citations:
            after = _past_citation(text, at, stop, kinds, rules.citations)
            if after > at:
                at = after
                continue
        out[u(size)] = text[u(at)]
        size, at = size + 1, at + 1
    return size


@helper
def _phrase(text: Text, start: int, stop: int, rules: LineRules, lowered: Text) -> int:
    for at in range(start, stop):
        byte: Any = text[u(at)]
        lowered[u(at - start)] = byte | 0x20 * ((byte >= 0x41) & (byte <= 0x5A))
    least = NO_PHRASE
    for at in range(stop - start):
        if rules.openings[u(lowered[u(at)]) << u(8) | u(lowered[u(at + 1)])]:
            found = longest_word(rules.phrases, lowered, at, stop - start)
            least = least if found < 0 else min(least, signed(rules.phrases.ids[found]))
    return least


@inline
def _sentences(words: Words, count: int) -> int:
    """One begins at the first word after a terminal mark that is no punctuation itself."""
    sentences, has_ended = min(count, 1), False
    for word in range(count):
        kind, is_single = words.kinds[u(word)], words.lengths[u(word)] == 1
        if is_single and kind & TERMINAL:
            has_ended = True
        elif has_ended and not (kind & PUNCTUATION and not kind & WORD):
            sentences, has_ended = sentences + 1, False
    return sentences


@kernel
def clean_lines(
    text: Text,
    bounds: NDArray[np.int64],
    kinds: Kinds,
    rules: LineRules,
    words: Words,
    lowered: Text,
    out: Text,
    ends: NDArray[np.int64],
    verdicts: NDArray[np.int64],
) -> None:
    """Writes the kept lines of each document to `out`, which has the size of `text`, and says where they end."""
    size = 0
    for document in range(len(bounds) - 1):
        at, stop = bounds[document], bounds[document + 1]
        opening, sentences, verdict = size, 0, KEPT
        while at < stop:
            end, after = next_line(text, at, stop, kinds)
            first, last = stripped(text, at, end, kinds)
            at = after
            count, longest = _spaced_words(text, first, last, kinds)
            if longest > rules.max_word_length or count < rules.min_words:
                continue
            grown = _append(text, first, last, kinds, rules, out, size)
            is_ended = rules.endings[u(decode(out, before(out, grown))[0] if grown > size else 0)]
            if not is_ended or (ends_with_dots(out, size, grown) and not rules.allows_dots):
                continue
            phrase = _phrase(out, size, grown, rules, lowered)
            if phrase == LOREM_IPSUM or phrase == CURLY_BRACKET:  # noqa: SIM109
                verdict = phrase
                break
            if phrase == NO_PHRASE:
                if sentences < rules.min_sentences:
                    sentences += _sentences(words, find_words(out, size, grown, kinds, words))
                out[u(grown)], size = NEWLINE, grown + 1
        first, last = stripped(out, opening, size, kinds)
        for place in range(last - first if first > opening else 0):
            out[u(opening + place)] = out[u(first + place)]
        size = ends[document] = opening + last - first
        verdicts[document] = TOO_FEW_SENTENCES if verdict == KEPT and sentences < rules.min_sentences else verdict
