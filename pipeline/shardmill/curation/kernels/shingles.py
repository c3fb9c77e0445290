"""Words without their case, spacing and punctuation, as hashes; and what is computed from runs of them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.curation.kernels.characters import ALONE, BETWEEN, IGNORED
from shardmill.curation.kernels.words import Text
from shardmill.tokenizer.kernels.intrinsics import MINIMA, either, least_hashes
from shardmill.tokenizer.kernels.jit import helper, inline, kernel, signed, u
from shardmill.tokenizer.kernels.strings import decode

Hashes = NDArray[np.uint64]
Numbers = NDArray[np.int64]
LETTER_FACTOR, WORD_FACTOR = 0x2545F4914F6CDD1D, 0x9E3779B97F4A7C15


@inline
def mixed(value: Any) -> Any:
    value = (value ^ value >> u(32)) * u(0xD6E8FEB86659FD93)
    return value ^ value >> u(32)


@helper
def _word_hashes(text: Text, at: int, stop: int, folds: NDArray[np.uint32], words: Hashes) -> int:
    """Returns their number. Where a word ends cannot be foreseen, so the loop does not branch on it."""
    count = state = 0
    while at < stop:
        point, at = decode(text, at)
        folded = signed(folds[u(point)])
        if folded == IGNORED:
            continue
        words[u(count)] = state
        if folded >= ALONE:
            count += state != 0
            words[u(count)], count, state = folded * LETTER_FACTOR, count + 1, 0
            continue
        count += (folded == BETWEEN) & (state != 0)
        state = either(folded == BETWEEN, 0, (state + folded) * LETTER_FACTOR)
    words[u(count)] = state
    return count + (state != 0)


@helper
def _mixed_words(text: Text, start: int, stop: int, folds: NDArray[np.uint32], words: Hashes) -> int:
    count = _word_hashes(text, start, stop, folds, words)
    for word in range(count):
        words[u(word)] = mixed(words[u(word)])
    return count


@helper
def _grams(words: Hashes, count: int, n: int, out: Hashes) -> int:
    """Returns their number. `out` may be `words`."""
    state, power = u(0), u(1)
    for word in range(min(n - 1, count)):
        state, power = state * u(WORD_FACTOR) + words[u(word)], power * u(WORD_FACTOR)
    for word in range(count - n + 1):
        state = state * u(WORD_FACTOR) + words[u(word + n - 1)]
        out[u(word)], state = mixed(state), state - words[u(word)] * power
    return max(0, count - n + 1)


@kernel
def find_grams(
    text: Text, bounds: Numbers, folds: NDArray[np.uint32], sizes: Numbers, words: Hashes, out: Hashes, ends: Numbers
) -> None:
    """Each document's n-grams, for each n of `sizes`. `ends` receives where they end in `out`, which has an entry for
    each byte and size."""
    found = 0
    for document in range(len(bounds) - 1):
        count = _mixed_words(text, bounds[document], bounds[document + 1], folds, words)
        for n in sizes:
            found += _grams(words, count, n, out[found:])
        ends[document] = found


class Permutations(NamedTuple):
    factors: NDArray[np.uint32]  # odd
    offsets: NDArray[np.uint32]
    minima: NDArray[np.uint32]  # room for one document's


@kernel
def sign(
    text: Text,
    bounds: Numbers,
    folds: NDArray[np.uint32],
    n: int,
    permutations: Permutations,
    words: Hashes,
    signatures: NDArray[np.uint8],
    counts: Numbers,
) -> None:
    """A row of `signatures` gets a byte of each permutation's least hash, and `counts` the number of n-grams."""
    factors, offsets, minima = permutations
    for document in range(len(bounds) - 1):
        count = _mixed_words(text, bounds[document], bounds[document + 1], folds, words)
        count = counts[document] = _grams(words, count, n, words)
        for at in range(0, len(minima), MINIMA):
            least_hashes(minima, at, factors, at, offsets, at, words, 0, count)
        for at in range(len(minima)):
            signatures[document, at] = u(minima[u(at)]) * u(WORD_FACTOR) >> u(56)
