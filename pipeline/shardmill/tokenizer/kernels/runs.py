"""Byte-level BPE for a window's unknown pieces. They are divided into runs, and those that no cache holds are merged
together."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.caches import RING, Caches, copy, find_slot, holds, recall, remember
from shardmill.tokenizer.kernels.intrinsics import VECTOR, prefetch
from shardmill.tokenizer.kernels.jit import helper, inline, signed, u
from shardmill.tokenizer.kernels.merge import SHORT, Workspace, link, made_by, merge_long, merge_short, unlink
from shardmill.tokenizer.kernels.trie import token_at, walk
from shardmill.tokenizer.kernels.window import Window, span
from shardmill.tokenizer.tables import ABSENT, NO_RANK, UNBRIDGED, Merges

LEAST_CACHED_RUN = 3
PIECE_END = UNBRIDGED + 1  # in place of a rank


@helper
def divide(text: NDArray[np.uint8], misses: int, merges: Merges, window: Window, work: Workspace) -> int:
    """Lays the unknown pieces end to end in the workspace, fills its `runs`, and returns their number.

    No merge crosses an unbridged pair of bytes, so the runs between such pairs are independent.
    """
    size = 0
    for miss in range(misses):
        start, stop = span(window, miss)
        if window.records[miss] >= 0:
            pass
        elif merges.lacks_bytes:  # tokenizers leaves out a byte that has no id, and lets its neighbours merge
            for at in range(start, stop):
                work.text[size] = text[at]
                size += merges.byte_ids[text[at]] != ABSENT
        else:
            copy(work.text, size, text, start, stop - start)
            size += stop - start
        window.ends[miss] = size
    link(work, merges, 0, size)
    for miss in range(misses):
        if window.ends[miss]:  # else nothing is laid out so far
            work.ranks[window.ends[miss] - 1] = PIECE_END
    runs = 0
    for place in range(size):
        work.runs[u(runs + 1)] = place + 1
        runs += work.ranks[u(place)] >= UNBRIDGED
    return runs


@inline
def _choose_cached(runs: int, wholes: NDArray[np.uint64], caches: Caches, window: Window, work: Workspace) -> None:
    """A run has the tokens of a piece with the same bytes, unless that is one of the `wholes`. So it can share the
    pieces' cache, where a new clause finds its old characters. A run that is all of its piece was sought already."""
    opens = True
    for run in range(runs):
        start, stop = signed(work.runs[u(run)]), signed(work.runs[u(run + 1)])
        closes = work.ranks[u(stop - 1)] == PIECE_END
        fits = LEAST_CACHED_RUN <= stop - start <= VECTOR and not (opens and closes)
        window.cached[u(run)] = fits and token_at(walk(wholes, work.text, start, stop)) < 0
        if window.cached[u(run)]:
            find_slot(caches, work.text, start, stop - start)
            prefetch(caches.pieces, caches.slots[RING])
        opens = closes


@helper
def encode_runs(
    runs: int, merges: Merges, wholes: NDArray[np.uint64], caches: Caches, window: Window, work: Workspace
) -> None:
    """Finds the tokens of each run below SHORT bytes."""
    _choose_cached(runs, wholes, caches, window, work)
    waiting = 0
    for run in range(runs):
        start = signed(work.runs[u(run)])
        size, tokens = work.runs[u(run + 1)] - start, 0
        if size < LEAST_CACHED_RUN:  # one or two bytes, so a merge at most
            rank = signed(work.ranks[u(start)])
            window.tokens[u(start)], window.tokens[u(start + 1)] = work.ids[u(start)], work.ids[u(start + 1)]
            tokens = size
            if rank < NO_RANK:
                window.tokens[u(start)], tokens = made_by(merges, rank), 1
        elif window.cached[u(run)]:
            find_slot(caches, work.text, start, size)
            if holds(caches, RING):
                tokens = recall(caches, RING, window.tokens, start)
        window.counts[u(run)] = tokens
        work.waiting[u(waiting)] = run
        waiting += tokens == 0 and size < SHORT
    merge_short(work, merges, waiting)
    for at in range(waiting):
        run = work.waiting[u(at)]
        start = signed(work.runs[u(run)])
        size = work.runs[u(run + 1)] - start
        tokens = window.counts[u(run)] = unlink(work, start, start + size, window.tokens, start) - start
        if window.cached[u(run)]:
            remember(caches, work.text, start, size, window.tokens, start, tokens)


@inline
def append_runs(
    miss: int, run: int, merges: Merges, window: Window, work: Workspace, out: NDArray[Any], count: int
) -> tuple[int, int]:
    """Appends the tokens of a piece, whose runs begin with `run`. Returns the next piece's run, and the new count."""
    while work.runs[u(run)] < window.ends[miss]:
        place = signed(work.runs[u(run)])
        if work.runs[u(run + 1)] - place >= SHORT:
            link(work, merges, place, work.runs[u(run + 1)] - place)
            count = merge_long(work, merges, work.runs[u(run + 1)] - place, out, count)
        else:
            copy(out, count, window.tokens, place, signed(window.counts[u(run)]))
            count += window.counts[u(run)]
        run += 1
    return run, count
