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
def _mixed(value: Any) -> Any:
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
def _grams(text: Text, start: int, stop: int, folds: NDArray[np.uint32], n: int, words: Hashes) -> int:
    """Leaves the hashes of the n-grams in `words`, and returns their number."""
    count = _word_hashes(text, start, stop, folds, words)
    for word in range(count):
        words[u(word)] = _mixed(words[u(word)])
    state, power = u(0), u(1)
    for word in range(min(n - 1, count)):
        state, power = state * u(WORD_FACTOR) + words[u(word)], power * u(WORD_FACTOR)
    for word in range(count - n + 1):
        state = state * u(WORD_FACTOR) + words[u(word + n - 1)]
        words[u(word)], state = _mixed(state), state - words[u(word)] * power
    return max(0, count - n + 1)


@kernel
def find_grams(text: Text, bounds: Numbers, folds: NDArray[np.uint32], n: int, out: Hashes, ends: Numbers) -> None:
    """`out` has an entry for each byte, and one more. `ends` receives where each document's n-grams end there."""
    count = 0
    for document in range(len(bounds) - 1):
        count += _grams(text, bounds[document], bounds[document + 1], folds, n, out[count:])
        ends[document] = count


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
        count = counts[document] = _grams(text, bounds[document], bounds[document + 1], folds, n, words)
        for at in range(0, len(minima), MINIMA):
            least_hashes(minima, at, factors, at, offsets, at, words, 0, count)
        for at in range(len(minima)):
            signatures[document, at] = u(minima[u(at)]) * u(WORD_FACTOR) >> u(56)


class Items(NamedTuple):
    """The distinct n-grams of some evaluation items."""

    grams: Hashes  # sorted, once for each item that has it
    owners: NDArray[np.int32]
    starts: NDArray[np.int32]  # by a gram's top bits: the first with those, and in the end their number
    shift: int


@kernel
def count_overlaps(grams: Hashes, items: Items, met: NDArray[np.bool_], counts: Numbers, touched: Numbers) -> int:
    """Counts, for each item, its n-grams among one document's. Returns how many items it has listed in `touched`.

    `met` has an entry for each of the items' n-grams, and is left all false, as it was found.
    """
    listed = 0
    for marking in (True, False):
        for gram in grams:
            top = gram >> u(items.shift)
            for at in range(items.starts[top], items.starts[top + u(1)]):
                if items.grams[u(at)] != gram:
                    continue
                if met[u(at)] == marking:
                    break
                met[u(at)], item = marking, items.owners[u(at)]
                if marking:
                    touched[listed] = item
                    listed += counts[item] == 0
                    counts[item] += 1
        if not listed:
            break
    return listed
