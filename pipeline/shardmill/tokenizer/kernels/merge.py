"""Byte pair encoding of one stretch of text: always merge the pair of lowest rank, the leftmost of equals."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.intrinsics import least_of_16
from shardmill.tokenizer.kernels.jit import helper, inline, signed, u
from shardmill.tokenizer.tables import ID_BITS, NO_RANK, PAIR_HASH, RANK_BITS, Merges

PLACE_BITS = 8
SHORT = 1 << PLACE_BITS  # fewer bytes than this find the lowest rank by scanning, and more by a tree
FAN = 16
NO_MERGE = NO_RANK << PLACE_BITS


class Workspace(NamedTuple):
    """A linked list of tokens, each at the place of its first byte.

    Each array holds the longest piece and SHORT entries more; `ranks` holds an eighth more again, for the tree.
    """

    ids: NDArray[np.uint32]
    ranks: NDArray[np.uint32]  # of the pair that starts at a place
    after: NDArray[np.int32]
    before: NDArray[np.int32]
    known: NDArray[np.uint8]  # a piece without the bytes that the vocabulary lacks; empty if it lacks none


@inline
def _rank(pairs: NDArray[np.uint64], left: Any, right: Any) -> Any:
    key = u(left) << u(ID_BITS) | u(right)
    mixed = key * u(PAIR_HASH)
    mixed = (mixed ^ mixed >> u(32)) * u(PAIR_HASH)
    last = u(len(pairs) - 1)
    # A slot that holds this pair leaves just its rank; any other leaves something greater than every rank.
    first = pairs[mixed >> u(40) & last] ^ key << u(RANK_BITS)
    second = pairs[mixed >> u(16) & last] ^ key << u(RANK_BITS)
    return signed(min(first, second, u(NO_RANK)))


@inline
def _link(text: NDArray[np.uint8], start: int, size: int, merges: Merges, work: Workspace) -> None:
    for place in range(size):
        work.ids[u(place)] = merges.byte_ids[text[u(start + place)]]
        work.after[u(place)] = place + 1
        work.before[u(place)] = place - 1


@inline
def _join(merges: Merges, work: Workspace, size: int, place: int, rank: int) -> tuple[int, int, int, int]:
    """Merges the pair at `place`. Returns the place that it empties, its own new rank, and the place and new rank
    of the pair before it, or -1."""
    token = merges.merged_ids[u(rank)]
    emptied = signed(work.after[u(place)])
    following = signed(work.after[u(emptied)])
    previous = signed(work.before[u(place)])
    work.ids[u(place)] = token
    work.after[u(place)] = following
    work.before[u(following)] = place
    # Both look-ups are made even at an end of the list: that is cheaper than a branch that cannot be foreseen.
    own = _rank(merges.pairs, token, work.ids[u(following)])
    earlier = _rank(merges.pairs, work.ids[u(max(previous, 0))], token)
    return emptied, own if following < size else NO_RANK, previous, earlier


@inline
def _unlink(work: Workspace, size: int, out: NDArray[Any], count: int) -> int:
    place = 0
    while place < size:
        out[u(count)] = work.ids[u(place)]
        count += 1
        place = work.after[u(place)]
    return count


@inline
def byte_rank(text: NDArray[np.uint8], at: int, merges: Merges) -> Any:
    return merges.byte_ranks[u(text[u(at)]) << u(8) | u(text[u(at + 1)])]


@helper
def merge_short(
    text: NDArray[np.uint8], start: int, size: int, merges: Merges, work: Workspace, out: NDArray[Any], count: int
) -> int:
    """Appends the tokens of 1 <= size < SHORT bytes, no two of them UNBRIDGED, to `out[:count]`."""
    ranks = work.ranks  # here rank << PLACE_BITS | place, so that the least one tells where it is
    _link(text, start, size, merges, work)
    for place in range(FAN):
        ranks[u(size - 1 + place)] = NO_MERGE
    for place in range(size - 1):
        ranks[u(place)] = byte_rank(text, start + place, merges) << PLACE_BITS | place
    while True:
        best = least_of_16(ranks, 0)
        for first in range(FAN, size - 1, FAN):
            best = min(best, least_of_16(ranks, first))
        if best >= NO_MERGE:
            return _unlink(work, size, out, count)
        place = best & SHORT - 1
        emptied, own, previous, earlier = _join(merges, work, size, place, best >> PLACE_BITS)
        ranks[u(emptied)] = NO_MERGE
        ranks[u(max(previous, 0))] = earlier << PLACE_BITS | previous  # with no previous pair, the next line undoes it
        ranks[u(place)] = own << PLACE_BITS | place


@inline
def _set_rank(tree: NDArray[np.uint32], leaves: int, place: int, rank: int) -> None:
    node = leaves + place
    tree[u(node)] = rank
    while node:
        node = (node - 1) // FAN
        least = least_of_16(tree, node * FAN + 1)
        if tree[u(node)] == least:
            break
        tree[u(node)] = least


@helper
def merge_long(
    text: NDArray[np.uint8], start: int, size: int, merges: Merges, work: Workspace, out: NDArray[Any], count: int
) -> int:
    """As `merge_short`, in O(n log n) for any size.

    The ranks are the leaves of a tree in which a node holds the least of its FAN children, `node * FAN + 1` and on.
    """
    tree = work.ranks
    leaves = (size + FAN - 2) // (FAN - 1)  # the first leaf, and so the number of inner nodes
    # The leaves lie on two levels, and the deeper ones come first from left to right. So places are rotated.
    deep = 0
    while deep < leaves:
        deep = deep * FAN + 1
    room = leaves * FAN + 1 - leaves
    turn = (deep - leaves) % room
    _link(text, start, size, merges, work)
    for node in range(leaves, leaves + room):
        tree[u(node)] = NO_RANK
    for place in range(size - 1):
        tree[u(leaves + (place + turn) % room)] = byte_rank(text, start + place, merges)
    for node in range(leaves - 1, -1, -1):
        tree[u(node)] = least_of_16(tree, node * FAN + 1)
    while tree[0] < NO_RANK:
        node = 0
        while node < leaves:
            node = node * FAN + 1
            while tree[u(node)] != tree[0]:
                node += 1
        place = (node - leaves - turn) % room
        emptied, own, previous, earlier = _join(merges, work, size, place, signed(tree[0]))
        _set_rank(tree, leaves, (emptied + turn) % room, NO_RANK)
        _set_rank(tree, leaves, node - leaves, own)
        if previous >= 0:
            _set_rank(tree, leaves, (previous + turn) % room, earlier)
    return _unlink(work, size, out, count)
