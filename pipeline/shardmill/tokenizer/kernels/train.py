"""The merge loop of BPE training: merge the most frequent pair, and of equals the one with the smallest ids.

It needs no hash table. Each place in the text knows the number of the pair that starts there. A pair that holds a
token can only arise in the merge that makes that token, so it is found by its other token, and the list of its places
is complete when that merge ends.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.intrinsics import prefetch
from shardmill.tokenizer.kernels.jit import helper, inline, kernel, signed

NONE = 0xFFFFFFFF
PAIR, BEFORE, AFTER, PIECE = range(4)  # columns of `nodes`
COUNT, TOKENS, START, SIZE = range(4)  # columns of `pairs`
PAIRS, PLACES, HEAPED, MERGED = range(4)  # entries of `sizes`
AHEAD = 12


class Training(NamedTuple):
    """For a text of n ids and a vocabulary of v tokens. The large arrays are touched only as far as they are used."""

    weights: NDArray[np.int64]  # each piece's count
    nodes: NDArray[np.uint32]  # [n, 4]: a linked list of each piece's tokens, each at the place of its first id
    pairs: NDArray[np.int64]  # [any, 4], zeros at first: count, left << 32 | right, and its stretch of `places`
    places: NDArray[np.uint32]  # [3n]: where each pair has stood, in rising order
    arrivals: NDArray[np.uint32]  # [n + 2, 2]: the pairs and places that one merge makes
    heap: NDArray[np.int64]  # [as many, 3]: a count that may be stale and too high, TOKENS, the pair
    partners: NDArray[np.int64]  # [2, v]: the latest pair made with each token on the left, and on the right
    sizes: NDArray[np.int64]
    merges: NDArray[np.int64]  # for each new token: left << 32 | right
    lengths: NDArray[np.int64]  # [v]: each token's length


@inline
def _outranks(heap: NDArray[np.int64], at: int, count: Any, tokens: Any) -> bool:
    return heap[at, 0] > count or (heap[at, 0] == count and heap[at, 1] < tokens)


@inline
def _put(heap: NDArray[np.int64], at: int, count: Any, tokens: Any, pair: Any) -> None:
    heap[at, 0], heap[at, 1], heap[at, 2] = count, tokens, pair


@helper
def _push(state: Training, pair: int) -> None:
    heap, at = state.heap, state.sizes[HEAPED]
    count, tokens = state.pairs[pair, COUNT], state.pairs[pair, TOKENS]
    state.sizes[HEAPED] += 1
    while at and not _outranks(heap, (at - 1) // 2, count, tokens):
        parent = (at - 1) // 2
        _put(heap, at, heap[parent, 0], heap[parent, 1], heap[parent, 2])
        at = parent
    _put(heap, at, count, tokens, pair)


@helper
def _pop(state: Training) -> None:
    state.sizes[HEAPED] -= 1
    heap, size, at = state.heap, state.sizes[HEAPED], 0
    count, tokens, pair = heap[size, 0], heap[size, 1], heap[size, 2]
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and _outranks(heap, child + 1, heap[child, 0], heap[child, 1]):
            child += 1
        if not _outranks(heap, child, count, tokens):
            break
        _put(heap, at, heap[child, 0], heap[child, 1], heap[child, 2])
        at = child
    _put(heap, at, count, tokens, pair)


@helper
def _enter(state: Training, first: int, least: int) -> None:
    """Gives the pairs from `first` on room for their places, and queues those that are frequent enough."""
    for pair in range(first, state.sizes[PAIRS]):
        state.pairs[pair, START] = state.sizes[PLACES]
        state.sizes[PLACES] += state.pairs[pair, SIZE]
        state.pairs[pair, SIZE] = 0
        if state.pairs[pair, COUNT] >= least:
            _push(state, pair)


@inline
def _record(state: Training, pair: Any, place: Any) -> None:
    state.places[state.pairs[pair, START] + state.pairs[pair, SIZE]] = place
    state.pairs[pair, SIZE] += 1


@kernel
def start_training(state: Training, bounds: NDArray[np.int64], least: int) -> None:
    """Links the pieces between the `bounds`, and counts their pairs.

    The first pairs are numbered already: each has its TOKENS, each place its PAIR, and `sizes` their number.
    """
    nodes, pairs = state.nodes, state.pairs
    for piece in range(len(bounds) - 1):
        first, last = bounds[piece], bounds[piece + 1] - 1
        for place in range(first, last + 1):
            nodes[place, BEFORE] = place - 1 if place > first else NONE
            nodes[place, AFTER] = place + 1
            nodes[place, PIECE] = piece
            if place < last:
                pairs[nodes[place, PAIR], COUNT] += state.weights[piece]
                pairs[nodes[place, PAIR], SIZE] += 1
            else:
                nodes[place, PAIR] = NONE
    _enter(state, 0, least)
    for place in range(bounds[-1]):
        if nodes[place, PAIR] != NONE:
            _record(state, nodes[place, PAIR], place)


@inline
def _arrive(
    state: Training, side: int, partner: Any, tokens: Any, place: Any, weight: Any, first: int, arrived: int
) -> None:
    """Starts the pair `tokens` at `place`. Pairs numbered below `first` belong to earlier merges."""
    pair = state.partners[side, partner]
    if pair < first:
        pair = state.partners[side, partner] = state.sizes[PAIRS]
        state.sizes[PAIRS] += 1
        state.pairs[pair, TOKENS] = tokens
    state.pairs[pair, COUNT] += weight
    state.pairs[pair, SIZE] += 1
    state.nodes[place, PAIR] = pair
    state.arrivals[arrived, 0], state.arrivals[arrived, 1] = pair, place


@helper
def _merge(state: Training, pair: int, token: int, least: int) -> None:
    nodes, pairs = state.nodes, state.pairs
    first, arrived = state.sizes[PAIRS], 0
    stop = pairs[pair, START] + pairs[pair, SIZE]
    for entry in range(pairs[pair, START], stop):
        prefetch(nodes, signed(state.places[min(entry + AHEAD, stop - 1)]) * 4)
        prefetch(state.weights, nodes[state.places[min(entry + AHEAD // 2, stop - 1)], PIECE])
        place = state.places[entry]
        if nodes[place, PAIR] != pair:
            continue
        weight = state.weights[nodes[place, PIECE]]
        previous, emptied = nodes[place, BEFORE], nodes[place, AFTER]
        following = nodes[emptied, PAIR]
        nodes[place, PAIR] = nodes[emptied, PAIR] = NONE
        nodes[place, AFTER] = nodes[emptied, AFTER]
        if previous != NONE:
            pairs[nodes[previous, PAIR], COUNT] -= weight
            left = pairs[nodes[previous, PAIR], TOKENS] >> 32
            _arrive(state, 0, left, left << 32 | token, previous, weight, first, arrived)
            arrived += 1
        if following != NONE:
            pairs[following, COUNT] -= weight
            nodes[nodes[place, AFTER], BEFORE] = place
            right = pairs[following, TOKENS] & NONE
            _arrive(state, 1, right, token << 32 | right, place, weight, first, arrived)
            arrived += 1
    _enter(state, first, least)
    for entry in range(arrived):
        _record(state, state.arrivals[entry, 0], state.arrivals[entry, 1])


@kernel
def continue_training(state: Training, wanted: int, least: int, longest: int, barred: NDArray[np.int64]) -> bool:
    """Merges until there are `wanted` merges or no pair occurs `least` times, passing over the `barred` pairs and
    those longer than `longest`.

    Returns False if it stopped early because `pairs` and `heap` need more rows.
    """
    while state.sizes[MERGED] < wanted and state.sizes[HEAPED]:
        if state.sizes[PAIRS] + state.partners.size > len(state.pairs):
            return False
        queued, tokens, pair = state.heap[0, 0], state.heap[0, 1], state.heap[0, 2]
        _pop(state)
        length = state.lengths[tokens >> 32] + state.lengths[tokens & NONE]
        count = state.pairs[pair, COUNT] * (length <= longest)
        for other in barred:
            count *= other != tokens
        if count == queued:
            state.merges[state.sizes[MERGED]] = tokens
            token = len(state.lengths) - len(state.merges) + state.sizes[MERGED]
            state.lengths[token] = length
            _merge(state, pair, token, least)
            state.sizes[MERGED] += 1
        elif count >= least:
            _push(state, pair)
    return True
