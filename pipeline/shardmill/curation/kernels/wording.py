"""A hash of a text's words and signs, for the pairs whose shingles prove too little. docs/curation.md has the rule."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.curation.kernels.characters import ALONE, BETWEEN, IGNORED, PUNCTUATION, SPACE
from shardmill.curation.kernels.shingles import LETTER_FACTOR, WORD_FACTOR, Hashes, Numbers, mixed
from shardmill.curation.kernels.words import Kinds, Text
from shardmill.tokenizer.kernels.jit import helper, inline, kernel, signed, u
from shardmill.tokenizer.kernels.strings import decode

# What a token is, in its hash's lowest bits. An operator makes the numbers beside it count.
WORD, NUMBER, YEAR, SIGN, OPERATOR, JOINER, PASSED_OVER = range(7)
KIND_BITS, KIND_MASK = 3, 7
BEFORE_YEAR, AFTER_YEAR = 4, 2  # the words that may belong to a date
ASCII_KINDS = np.full(128, PASSED_OVER, np.uint8)
for _signs, _kind in ((b"#$%&)]{}|~@\\", SIGN), (b"=+*^<>([", OPERATOR), (b"-/", JOINER)):
    ASCII_KINDS[list(_signs)] = _kind


@inline
def _token(value: Any, kind: int) -> Any:
    return u(value) << u(KIND_BITS) | u(kind)


@inline
def _kind_of(token: Any) -> int:
    return signed(token & u(KIND_MASK))


@inline
def _word_kind(text: Text, start: int) -> int:
    if not 0x30 <= text[u(start)] <= 0x39:
        return WORD
    century = signed(text[u(start)] - 0x30) * 10 + signed(text[u(start + 1)]) - 0x30
    has_four = 0x30 <= text[u(start + 3)] <= 0x39 and not 0x30 <= text[u(start + 4)] <= 0x39
    return YEAR if 19 <= century <= 20 and 0x30 <= text[u(start + 2)] <= 0x39 and has_four else NUMBER


@helper
def _tokens(text: Text, at: int, stop: int, folds: NDArray[np.uint32], kinds: Kinds, tokens: Hashes) -> int:
    """Returns their number."""
    count = state = start = 0
    while at < stop:
        point, after = decode(text, at)
        folded = signed(folds[u(point)])
        if IGNORED < folded < ALONE:
            start, state = start if state else at, (state + folded) * LETTER_FACTOR
        elif folded != IGNORED:
            if state:
                tokens[u(count)], count, state = _token(mixed(u(state)), _word_kind(text, start)), count + 1, 0
            if point < 0x80:
                kind = signed(ASCII_KINDS[u(point)])
            else:
                kind = WORD if folded != BETWEEN else PASSED_OVER if kinds[u(point)] & (SPACE | PUNCTUATION) else SIGN
            tokens[u(count)] = _token(folded or point, kind)
            count += kind != PASSED_OVER
        at = after
    tokens[u(count)] = _token(mixed(u(state)), _word_kind(text, start))
    return count + (state != 0)


@helper
def _pass_over_date(tokens: Hashes, count: int, at: int, step: int, words: int) -> None:
    while words and 0 <= at < count and _kind_of(tokens[u(at)]) not in (YEAR, PASSED_OVER):
        words -= _kind_of(tokens[u(at)]) == WORD
        tokens[u(at)], at = PASSED_OVER, at + step


@helper
def _hash_without_numbers(tokens: Hashes, count: int) -> Any:
    for at in range(count):
        if _kind_of(tokens[u(at)]) == YEAR:
            _pass_over_date(tokens, count, at - 1, -1, BEFORE_YEAR)
            _pass_over_date(tokens, count, at + 1, 1, AFTER_YEAR)
    state, before, tokens[u(count)] = u(0), WORD, WORD
    for at in range(count):
        kind = _kind_of(tokens[u(at)])
        is_operand = kind == NUMBER and OPERATOR in (before, _kind_of(tokens[u(at + 1)]))
        if kind in (WORD, SIGN, OPERATOR, JOINER) or is_operand:
            state = mixed(state * u(WORD_FACTOR) + tokens[u(at)])
        before = kind
    return state


@kernel
def hash_wording(
    text: Text,
    bounds: Numbers,
    folds: NDArray[np.uint32],
    kinds: Kinds,
    keeps_numbers: NDArray[np.bool_],
    tokens: Hashes,
    out: Hashes,
) -> None:
    """`tokens` has an entry for each byte of the longest text, and one more."""
    for document in range(len(out)):
        count, state = _tokens(text, bounds[document], bounds[document + 1], folds, kinds, tokens), u(0)
        for at in range(count * keeps_numbers[document]):
            state = mixed(state * u(WORD_FACTOR) + tokens[u(at)])
        out[document] = state if keeps_numbers[document] else _hash_without_numbers(tokens, count)
