"""Byte pair encoding of runs of text: always merge the pair of lowest rank, the leftmost of equals."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.intrinsics import PLACE_BITS, either, least_of_16, least_with_place, prefetch
from shardmill.tokenizer.kernels.jit import helper, inline, kernel, signed, u
from shardmill.tokenizer.tables import ABSENT, ID_BITS, NO_RANK, PAIR_HASH, RANK_BITS, Merges

SHORT = 1 << PLACE_BITS  # fewer bytes than this find the lowest rank by scanning, and more by a tree
FAN = 16
TOGETHER = 1024  # tokens, or bytes, that are merged at a time: they then stay in the L1 cache


class Workspace(NamedTuple):
    """Some text, and a linked list of its tokens, each at the place of its first byte.

    Each array covers the text and SHORT entries more; `ranks` holds an eighth more again, for the tree.
    """

    text: NDArray[np.uint8]
    ids: NDArray[np.uint32]
    ranks: NDArray[np.uint32]  # of the pair that starts at a place
    after: NDArray[np.int32]
    before: NDArray[np.int32]
    runs: NDArray[np.int32]  # where each run starts, the first at zero, and where the last one ends
    waiting: NDArray[np.int32]  # the numbers of the runs to be merged
    turns: NDArray[np.int32]  # rows of (start, stop, least rank with its place) for those that are not done


@inline
def _pick(digest: Any, choices: int) -> Any:
    return (digest >> u(32)) * u(choices) >> u(32)


@inline
def _pair(work: Workspace, place: int, stop: int) -> Any:
    """The key of the pair at `place`. A run's last token gets one that has NO_RANK, which is cheaper than a branch."""
    following = signed(work.after[u(place)])
    return u(either(following < stop, signed(work.ids[u(place)]) << ID_BITS | work.ids[u(following)], -1))


@inline
def _slot(merges: Merges, key: Any) -> Any:
    digest = key * u(PAIR_HASH)
    digest = (digest ^ digest >> u(32)) * u(PAIR_HASH)
    pilot = u(merges.pilots[_pick(digest, len(merges.pilots))])
    return _pick((digest ^ pilot << u(16)) * u(PAIR_HASH), len(merges.pairs))


@inline
def _rank_in(merges: Merges, slot: Any, key: Any) -> int:
    entry = merges.pairs[u(slot)]
    # The top bits of a small negative number are ones. `min` would do, but becomes a branch that waits for the slot.
    difference = (entry ^ key << u(RANK_BITS)) >> u(RANK_BITS)
    return signed(entry | (u(0) - difference) >> u(2 * ID_BITS)) & NO_RANK


@inline
def _rank(work: Workspace, merges: Merges, place: int, stop: int) -> int:
    key = _pair(work, place, stop)
    return _rank_in(merges, _slot(merges, key), key)


@inline
def _byte_rank(work: Workspace, merges: Merges, at: int) -> Any:
    return merges.byte_ranks[u(work.text[u(at)]) << u(8) | u(work.text[u(at + 1)])]


@inline
def _chain(work: Workspace, size: int) -> None:
    for place in range(size):
        work.after[u(place)] = place + 1
        work.before[u(place)] = place - 1


@inline
def link(work: Workspace, merges: Merges, start: int, size: int) -> None:
    """Makes a token of each of `size` bytes from `start`, at the places from zero. The last rank means nothing."""
    for place in range(size):
        work.ids[u(place)] = merges.byte_ids[work.text[u(start + place)]]
        work.ranks[u(place)] = _byte_rank(work, merges, start + place)
    _chain(work, size)


@inline
def _tied(merges: Merges, left: Any, right: Any) -> int:
    key, low, high = u(signed(left) << ID_BITS | right) << u(RANK_BITS), 0, len(merges.ties) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if merges.ties[middle] < key else (low, middle)
    return signed(merges.ties[low] - key)


@inline
def made_by(merges: Merges, rank: int) -> int:
    return rank if merges.ranks_are_ids else signed(merges.merged_ids[u(rank)])


@inline
def _join(work: Workspace, merges: Merges, place: int, rank: int) -> int:
    """Merges the pair at `place`, and returns the place that it empties. The ranks are left to the caller."""
    token, emptied = made_by(merges, rank), signed(work.after[u(place)])
    if token == ABSENT:
        token = _tied(merges, work.ids[u(place)], work.ids[u(emptied)])
    following = signed(work.after[u(emptied)])
    work.ids[u(place)] = token
    work.after[u(place)] = following
    work.before[u(following)] = place
    return emptied


@inline
def _previous(work: Workspace, start: int, place: int) -> int:
    """The first place of a run gives itself."""
    return either(place > start, work.before[u(place)], place)


@inline
def unlink(work: Workspace, start: int, stop: int, out: NDArray[Any], count: int) -> int:
    """Appends a run's tokens to `out[:count]`."""
    while start < stop:
        out[u(count)] = work.ids[u(start)]
        count += 1
        start = work.after[u(start)]
    return count


@helper
def merge_short(work: Workspace, merges: Merges, waiting: int) -> None:
    """Merges the first `waiting` runs of that list, which are linked and below SHORT bytes.

    Each merge waits on memory for the one before it in its run. So the runs take turns, and each step of a merge is
    a loop that starts the loads for the next.
    """
    turns = work.turns
    for at in range(waiting):
        turns[u(3 * at)], turns[u(3 * at + 1)] = work.runs[u(work.waiting[at])], work.runs[u(work.waiting[at] + 1)]
    rows = 3 * waiting
    while rows:
        kept = 0
        for row in range(0, rows, 3):
            start, stop = signed(turns[u(row)]), signed(turns[u(row + 1)])
            best = least_with_place(work.ranks, start, stop - start - 1)
            for offset in range(32, stop - start - 1, 32):
                best = min(best, least_with_place(work.ranks, start + offset, stop - start - 1 - offset) + offset)
            turns[u(kept)], turns[u(kept + 1)], turns[u(kept + 2)] = start, stop, best
            if not merges.ranks_are_ids:
                prefetch(merges.merged_ids, either(best >> PLACE_BITS < NO_RANK, best >> PLACE_BITS, 0))
            kept += 3 * (best >> PLACE_BITS < NO_RANK)
        rows = kept
        for row in range(0, rows, 3):
            start, stop, best = signed(turns[u(row)]), signed(turns[u(row + 1)]), signed(turns[u(row + 2)])
            place = start + (best & SHORT - 1)
            work.ranks[u(_join(work, merges, place, best >> PLACE_BITS))] = NO_RANK
            previous = _previous(work, start, place)
            earlier, own = _slot(merges, _pair(work, previous, stop)), _slot(merges, _pair(work, place, stop))
            prefetch(merges.pairs, earlier)
            prefetch(merges.pairs, own)
            work.ranks[u(previous)], work.ranks[u(place)] = earlier, own  # slots, until the next loop
            turns[u(row + 2)] = place
        for row in range(0, rows, 3):
            start, stop, place = signed(turns[u(row)]), signed(turns[u(row + 1)]), signed(turns[u(row + 2)])
            previous = _previous(work, start, place)
            work.ranks[u(previous)], work.ranks[u(place)] = (
                _rank_in(merges, work.ranks[u(previous)], _pair(work, previous, stop)),
                _rank_in(merges, work.ranks[u(place)], _pair(work, place, stop)),
            )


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
def merge_long(work: Workspace, merges: Merges, size: int, out: NDArray[Any], count: int) -> int:
    """Merges the first `size` ids of the workspace, in O(n log n), and appends the tokens to `out[:count]`.

    The ranks are the leaves of a tree in which a node holds the least of its FAN children, `node * FAN + 1` and on.
    """
    _chain(work, size)
    tree = work.ranks
    leaves = (size + FAN - 2) // (FAN - 1)  # the first leaf, and so the number of inner nodes
    # The leaves lie on two levels, and the deeper ones come first from left to right. So places are rotated.
    deep = 0
    while deep < leaves:
        deep = deep * FAN + 1
    room = leaves * FAN + 1 - leaves
    turn = (deep - leaves) % room
    for node in range(leaves, leaves + room):
        tree[u(node)] = NO_RANK
    for place in range(size - 1):
        tree[u(leaves + (place + turn) % room)] = _rank(work, merges, place, size)
    for node in range(leaves - 1, -1, -1):
        tree[u(node)] = least_of_16(tree, node * FAN + 1)
    while tree[0] < NO_RANK:
        node = 0
        while node < leaves:
            node = node * FAN + 1
            while tree[u(node)] != tree[0]:
                node += 1
        place = (node - leaves - turn) % room
        emptied, previous = _join(work, merges, place, signed(tree[0])), _previous(work, 0, place)
        earlier, own = _rank(work, merges, previous, size), _rank(work, merges, place, size)
        _set_rank(tree, leaves, (emptied + turn) % room, NO_RANK)
        _set_rank(tree, leaves, node - leaves, own)
        if previous < place:
            _set_rank(tree, leaves, (previous + turn) % room, earlier)
    return unlink(work, 0, size, out, count)


@helper
def merge_runs(work: Workspace, merges: Merges, runs: int) -> None:
    """Merges the first `runs` of the workspace, given only their ids, of which each has fewer than SHORT."""
    size = signed(work.runs[runs])
    _chain(work, size)
    for place in range(size):
        work.ranks[u(place)] = _slot(merges, _pair(work, place, size))  # slots, until the next loop
        prefetch(merges.pairs, work.ranks[u(place)])
    for place in range(size):
        work.ranks[u(place)] = _rank_in(merges, work.ranks[u(place)], _pair(work, place, size))
    for run in range(runs):
        work.waiting[u(run)] = run
    merge_short(work, merges, runs)


@kernel
def merge_further(
    work: Workspace, merges: Merges, ids: NDArray[Any], ends: NDArray[np.int64], out: NDArray[Any], count: int
) -> int:
    """Goes on merging the tokens of each piece, which `ends` divides `ids` into, and appends them to `out[:count]`.

    `ends` then divides `out`. The workspace covers the longest piece, and TOGETHER + SHORT ids.
    """
    piece = start = 0
    while piece < len(ends):
        runs = size = 0
        while piece + runs < len(ends) and size < TOGETHER and runs < TOGETHER:
            if ends[piece + runs] - start - size >= SHORT:
                break
            size = work.runs[u(runs + 1)] = ends[piece + runs] - start
            runs += 1
        size = size if runs else ends[piece] - start
        for place in range(size):
            work.ids[u(place)] = ids[u(start + place)]
        if runs:
            merge_runs(work, merges, runs)
            for run in range(runs):
                count = ends[piece + run] = unlink(work, work.runs[u(run)], work.runs[u(run + 1)], out, count)
        else:
            count = ends[piece] = merge_long(work, merges, size, out, count)
        piece, start = piece + max(runs, 1), start + size
    return count
