"""Turns pieces into tokens, a window of them at a time.

The tokens of cached pieces are staged. The other pieces are sought in the log. Those that it lacks are divided into
runs, and the runs that no cache holds are merged together. Then the two kinds of tokens are spliced.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.caches import (
    RING,
    Caches,
    copy,
    fetch_batch,
    fetch_directory,
    find_record,
    find_slot,
    holds,
    piece_digest,
    recall,
    recall_hits,
    recall_record,
    record_piece,
    records,
    remember,
)
from shardmill.tokenizer.kernels.intrinsics import VECTOR, prefetch
from shardmill.tokenizer.kernels.jit import helper, inline, kernel, signed, u
from shardmill.tokenizer.kernels.merge import SHORT, Workspace, link, merge_long, merge_short, unlink
from shardmill.tokenizer.kernels.strings import longest_word
from shardmill.tokenizer.tables import ABSENT, UNBRIDGED, Lexicon, Merges

WINDOW = 2048  # pieces
MISSED_BYTES = 1024  # a window ends early once its misses have this many, so that they are merged in the L1 cache
LEAST_CACHED_RUN = 3


class Window(NamedTuple):
    """Token arrays have the caches' type."""

    staged: NDArray[Any]  # a vector for each piece of the window
    # These have MISSED_BYTES entries, one for each miss.
    pieces: NDArray[np.int64]  # its number
    gaps: NDArray[np.int64]  # how many staged tokens come before it
    digests: NDArray[np.uint64]
    records: NDArray[np.int64]  # its place in the log, or -1
    ends: NDArray[np.int64]  # where its bytes end in the workspace
    # These are as long as the workspace's.
    tokens: NDArray[Any]  # each run's, from the place of its first byte
    counts: NDArray[np.uint8]  # how many each run has there


@helper
def _search_log(text: NDArray[np.uint8], cuts: NDArray[np.uint32], misses: int, caches: Caches, window: Window) -> None:
    for miss in range(misses):
        start, stop = signed(cuts[window.pieces[miss]]), signed(cuts[window.pieces[miss] + 1])
        window.digests[miss] = piece_digest(text, start, stop - start)
    for miss in range(misses):
        fetch_directory(caches, window.digests[miss])
    for miss in range(misses):
        window.records[miss] = find_record(caches, window.digests[miss])
    for miss in range(misses):
        prefetch(caches.log, window.records[miss])
    for miss in range(misses):
        start, stop = signed(cuts[window.pieces[miss]]), signed(cuts[window.pieces[miss] + 1])
        if not records(caches, window.records[miss], text, start, stop - start):
            window.records[miss] = -1


@helper
def _divide(
    text: NDArray[np.uint8], cuts: NDArray[np.uint32], misses: int, merges: Merges, window: Window, work: Workspace
) -> int:
    """Lays the unknown pieces end to end in the workspace, fills its `runs`, and returns their number.

    No merge crosses an unbridged pair of bytes, so the runs between such pairs are independent.
    """
    size = 0
    for miss in range(misses):
        start, stop = signed(cuts[window.pieces[miss]]), signed(cuts[window.pieces[miss] + 1])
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
            work.ranks[window.ends[miss] - 1] = UNBRIDGED
    runs = 0
    for place in range(size):
        work.runs[u(runs + 1)] = place + 1
        runs += work.ranks[u(place)] == UNBRIDGED
    return runs


@helper
def _encode_runs(runs: int, shared: int, merges: Merges, caches: Caches, window: Window, work: Workspace) -> None:
    """Finds the tokens of each run below SHORT bytes. Those of up to `shared` bytes use the pieces' cache."""
    for run in range(runs):
        start = signed(work.runs[u(run)])
        size = work.runs[u(run + 1)] - start
        find_slot(caches, work.text, start, size if LEAST_CACHED_RUN <= size <= shared else 0)
        prefetch(caches.pieces, caches.slots[RING])
    waiting = 0
    for run in range(runs):
        start = signed(work.runs[u(run)])
        size, tokens = work.runs[u(run + 1)] - start, 0
        if size < LEAST_CACHED_RUN:  # one or two bytes, so a merge at most
            rank = work.ranks[u(start)]
            window.tokens[u(start)], window.tokens[u(start + 1)] = work.ids[u(start)], work.ids[u(start + 1)]
            tokens = size
            if rank < len(merges.merged_ids):
                window.tokens[u(start)], tokens = merges.merged_ids[u(rank)], 1
        elif size <= shared:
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
        if size <= shared:
            remember(caches, work.text, start, size, window.tokens, start, tokens)


@inline
def _whole_id(wholes: Lexicon, text: NDArray[np.uint8], start: int, stop: int) -> int:
    word = longest_word(wholes, text, start, stop) if len(wholes.ids) else -1
    return (
        signed(wholes.ids[word]) if word >= 0 and wholes.bounds[word + 1] - wholes.bounds[word] == stop - start else -1
    )


@helper
def _splice(
    text: NDArray[np.uint8],
    cuts: NDArray[np.uint32],
    misses: int,
    merges: Merges,
    wholes: Lexicon,
    caches: Caches,
    window: Window,
    work: Workspace,
    out: NDArray[Any],
    count: int,
) -> int:
    """Appends the window's tokens, up to those of its last miss."""
    run = staged = 0
    for miss in range(misses):
        copy(out, count, window.staged, staged, window.gaps[miss] - staged)
        count += window.gaps[miss] - staged
        staged, first = window.gaps[miss], count
        start, stop = signed(cuts[window.pieces[miss]]), signed(cuts[window.pieces[miss] + 1])
        if window.records[miss] >= 0:
            count += recall_record(caches, window.records[miss], text, start, out, count)
            continue
        while work.runs[u(run)] < window.ends[miss]:
            place = signed(work.runs[u(run)])
            if work.runs[u(run + 1)] - place >= SHORT:
                link(work, merges, place, work.runs[u(run + 1)] - place)
                count = merge_long(work, merges, work.runs[u(run + 1)] - place, out, count)
            else:
                copy(out, count, window.tokens, place, signed(window.counts[u(run)]))
                count += window.counts[u(run)]
            run += 1
        whole = _whole_id(wholes, text, start, stop)
        if whole >= 0:
            out[first], count = whole, first + 1
        record_piece(caches, window.digests[miss], text, start, stop - start, out, first, count - first)
    return count


@kernel
def encode_pieces(
    text: NDArray[np.uint8],
    cuts: NDArray[np.uint32],
    last_pieces: NDArray[np.int64],
    begin: int,
    end: int,
    merges: Merges,
    wholes: Lexicon,
    caches: Caches,
    window: Window,
    work: Workspace,
    out: NDArray[Any],
    count: int,
    ends: NDArray[np.int64],
) -> int:
    """Appends documents' tokens to `out[:count]`, each between `begin` and `end` unless those are negative.

    Document i has the pieces before `last_pieces[i]`, and `ends[i]` receives where its tokens end. A piece in `wholes`
    is one token, whatever the merges say. `cuts` ends with AHEAD more copies of its last entry. `text` is readable for
    a VECTOR past that, and `out` has room for a token a byte, the separators and a VECTOR.
    """
    # Without `wholes`, a run has the same tokens as a piece of the same bytes, and can share its cache: a new clause is
    # made of old characters.
    shared = 0 if len(wholes.ids) else VECTOR
    fetch_batch(text, cuts, 0, caches)
    piece = 0
    for document in range(len(last_pieces)):
        if begin >= 0:
            out[count] = begin
            count += 1
        while piece < last_pieces[document]:
            stop = min(last_pieces[document], piece + WINDOW)
            staged = misses = missed_bytes = 0
            while missed_bytes < MISSED_BYTES:
                piece, staged = recall_hits(text, cuts, piece, stop, caches, window.staged, staged)
                if piece == stop:
                    break
                window.pieces[u(misses)], window.gaps[u(misses)] = piece, staged
                misses += 1
                missed_bytes += max(1, signed(cuts[u(piece + 1)] - cuts[u(piece)]))
                piece += 1
            spliced = 0
            if misses:
                _search_log(text, cuts, misses, caches, window)
                _encode_runs(_divide(text, cuts, misses, merges, window, work), shared, merges, caches, window, work)
                count = _splice(text, cuts, misses, merges, wholes, caches, window, work, out, count)
                spliced = window.gaps[misses - 1]
            copy(out, count, window.staged, spliced, staged - spliced)
            count += staged - spliced
        if end >= 0:
            out[count] = end
            count += 1
        ends[document] = count
    return count
