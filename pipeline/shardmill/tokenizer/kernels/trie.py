"""A double-array trie of byte strings, in which a step costs one load.

A node is `base << 32 | id + 1 << LABEL_BITS | byte + 1`, and its child by a byte lies at `base + byte`. No two nodes
share a base, so the byte that a node records proves whose child it is. Leaves have the base 0. The root lies at 0, and
the node 0 is a dead end.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.jit import helper, inline, kernel, signed, u
from shardmill.tokenizer.tables import LABEL_BITS, Lexicon

FAN = 256
SEARCHED = 2 * FAN  # how far behind the last node a gap is looked for


@inline
def step(trie: NDArray[np.uint64], node: Any, byte: Any) -> Any:
    child = trie[(node >> u(32)) + u(byte)]
    return child if child & u((1 << LABEL_BITS) - 1) == u(byte) + u(1) else u(0)


@inline
def token_at(node: Any) -> int:
    """The id of the word that ends there, or -1."""
    return signed((node & u(0xFFFFFFFF)) >> u(LABEL_BITS)) - 1


@inline
def walk(trie: NDArray[np.uint64], text: NDArray[np.uint8], start: int, stop: int) -> Any:
    node = trie[0]
    for at in range(start, stop):
        node = step(trie, node, text[u(at)])
        if not node:
            break
    return node


@helper
def _free_base(
    trie: NDArray[np.uint64], taken: NDArray[np.bool_], labels: NDArray[np.int64], count: int, at: int
) -> int:
    base = max(1, at - labels[0])
    while True:
        fits = 0
        while fits < count and not trie[base + labels[fits]]:
            fits += 1
        if fits == count and not taken[base]:
            return base
        base += 1


@kernel
def _build(
    words: Lexicon,
    trie: NDArray[np.uint64],
    taken: NDArray[np.bool_],
    stack: NDArray[np.int64],
    labels: NDArray[np.int64],
) -> int:
    """Returns how much of `trie` is used, or 0 if it is too small. It and `taken` start as zeros, and no word is empty.

    `stack` has a row of four for each word and one more, and `labels` FAN entries.
    """
    stack[0, 0], stack[0, 1], stack[0, 2], stack[0, 3] = 0, 0, len(words.ids), 0
    rows, gap, top = 1, 1, 0
    while rows:
        rows -= 1
        place, low, high, depth = stack[rows, 0], stack[rows, 1], stack[rows, 2], stack[rows, 3]
        if low < high and words.bounds[low + 1] - words.bounds[low] == depth:
            trie[place] |= u(words.ids[low] + 1) << u(LABEL_BITS)
            low += 1
        count = 0
        for word in range(low, high):
            byte = words.text[words.bounds[word] + depth]
            if count == 0 or byte != labels[count - 1]:
                labels[count] = byte
                stack[rows + count, 1], stack[rows + count, 3] = word, depth + 1
                count += 1
            stack[rows + count - 1, 2] = word + 1
        if top + 4 * FAN > len(trie):
            return 0
        if count:
            gap = max(gap, top - SEARCHED)
            while trie[gap]:
                gap += 1
            base = _free_base(trie, taken, labels, count, gap)
            taken[base] = True
            trie[place] |= u(base) << u(32)
            for child in range(count):
                stack[rows + child, 0] = base + labels[child]
                trie[base + labels[child]] = labels[child] + 1
            rows += count
            top = max(top, base + labels[count - 1])
    return top + FAN


@kernel
def find_node(trie: NDArray[np.uint64], text: NDArray[np.uint8]) -> int:
    return signed(walk(trie, text, 0, len(text)))


def make_trie(words: Lexicon) -> NDArray[np.uint64]:
    if not len(words.ids):  # which spares most tokenizers a compilation
        return np.zeros(FAN, np.uint64)
    room, used = len(words.text) + 8 * FAN, 0
    while not used:
        trie, stack = np.zeros(room := 2 * room, np.uint64), np.empty((len(words.ids) + 1, 4), np.int64)
        used = _build(words, trie, np.zeros(room, bool), stack, np.empty(FAN, np.int64))
    return trie[:used].copy()
