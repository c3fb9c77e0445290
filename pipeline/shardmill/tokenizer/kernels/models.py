"""The models that work on characters, each as `tokenizers` defines it.

Each takes a word that lies in `work.text[:size]`, writes its tokens from the start of `out`, and returns their number.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.jit import helper, inline, signed, u
from shardmill.tokenizer.kernels.merge import Workspace
from shardmill.tokenizer.kernels.strings import decode
from shardmill.tokenizer.kernels.trie import step, token_at, walk
from shardmill.tokenizer.tables import ABSENT, Vocabulary


@inline
def _has_bytes(vocabulary: Vocabulary, text: NDArray[np.uint8], start: int, stop: int) -> bool:
    for at in range(start, stop):  # noqa: SIM110  (kernels have no generators)
        if vocabulary.byte_ids[text[u(at)]] == ABSENT:
            return False
    return True


@inline
def _fall_back(
    vocabulary: Vocabulary, text: NDArray[np.uint8], start: int, stop: int, out: NDArray[Any], count: int
) -> int:
    for at in range(start, stop):
        out[u(count + at - start)] = vocabulary.byte_ids[text[u(at)]]
    return count + stop - start


@inline
def whole_word(vocabulary: Vocabulary, work: Workspace, size: int, out: NDArray[Any]) -> int:
    token = token_at(walk(vocabulary.trie, work.text, 0, size))
    out[0] = token if token >= 0 else vocabulary.unknown
    return 1


@inline
def word_pieces(vocabulary: Vocabulary, work: Workspace, size: int, out: NDArray[Any]) -> int:
    """The longest token first. A word that is too long, or that cannot be finished, is unknown as a whole."""
    characters = 0
    for at in range(size if size > vocabulary.longest_word else 0):
        characters += work.text[u(at)] & 0xC0 != 0x80
    start = count = 0
    while start < size and characters <= vocabulary.longest_word:
        node, stop = u(vocabulary.inner_root) if start else vocabulary.trie[0], start
        for at in range(start, size):
            node = step(vocabulary.trie, node, work.text[u(at)])
            if not node:
                break
            if token_at(node) >= 0:
                out[u(count)], stop = token_at(node), at + 1
        if stop == start:
            break
        start, count = stop, count + 1
    if start < size:
        out[0], count = vocabulary.unknown, 1
    return count


@inline
def _offer(work: Workspace, best: NDArray[np.float64], start: int, stop: int, token: int, score: float) -> None:
    if score > best[u(stop)]:
        best[u(stop)], work.before[u(stop)], work.ids[u(stop)] = score, start, token


@helper
def _viterbi(vocabulary: Vocabulary, work: Workspace, best: NDArray[np.float64], size: int) -> None:
    """Links the likeliest tokens by `after`, each with its id at the place where it ends. Of equals, the first
    stays."""
    best[0] = 0
    for at in range(size):
        best[u(at + 1)] = -np.inf
    start = 0
    while start < size:
        node, width, known = vocabulary.trie[0], decode(work.text, start)[1] - start, False
        for at in range(start, size):
            node = step(vocabulary.trie, node, work.text[u(at)])
            if not node:
                break
            token = token_at(node)
            if token >= 0:
                _offer(work, best, start, at + 1, token, vocabulary.scores[u(token)] + best[u(start)])
                known |= at + 1 - start == width
        if not known:
            _offer(work, best, start, start + width, vocabulary.unknown, vocabulary.unknown_score + best[u(start)])
        start += width
    while start:
        work.after[u(work.before[u(start)])] = start
        start = signed(work.before[u(start)])


@inline
def likeliest(vocabulary: Vocabulary, work: Workspace, best: NDArray[np.float64], size: int, out: NDArray[Any]) -> int:
    """Unigram. Adjoining unknowns become one stretch, which is then looked up, spelt in bytes, or left unknown."""
    _viterbi(vocabulary, work, best, size)
    start = count = 0
    while start < size:
        stop = signed(work.after[u(start)])
        token = signed(work.ids[u(stop)])
        if token == vocabulary.unknown:
            while stop < size and work.ids[u(work.after[u(stop)])] == vocabulary.unknown:
                stop = signed(work.after[u(stop)])
            token = token_at(walk(vocabulary.trie, work.text, start, stop))
        if token < 0 and _has_bytes(vocabulary, work.text, start, stop):
            count = _fall_back(vocabulary, work.text, start, stop, out, count)
        else:
            out[u(count)] = token if token >= 0 else vocabulary.unknown
            count += 1
        start = stop
    return count


@inline
def spell(vocabulary: Vocabulary, work: Workspace, size: int, count: int) -> int:
    """For BPE: appends the tokens that are then merged to `work.ids[:count]`.

    As in the library, an unknown token is held back until a known character or the word's end.
    """
    whole = token_at(walk(vocabulary.trie, work.text, 0, size)) if vocabulary.whole_first else -1
    if whole >= 0:
        work.ids[u(count)] = whole
        return count + 1
    start, held = 0, False
    while start < size:
        stop = decode(work.text, start)[1]
        token = token_at(walk(vocabulary.trie, work.text, start, stop))
        if token < 0 and _has_bytes(vocabulary, work.text, start, stop):
            count = _fall_back(vocabulary, work.text, start, stop, work.ids, count)
        elif token >= 0:
            work.ids[u(count)] = vocabulary.unknown
            work.ids[u(count + held)] = token
            count, held = count + held + 1, False
        elif vocabulary.unknown >= 0:
            work.ids[u(count)] = vocabulary.unknown
            count, held = count + (held and not vocabulary.fuses), True
        start = stop
    work.ids[u(count)] = vocabulary.unknown
    return count + held
