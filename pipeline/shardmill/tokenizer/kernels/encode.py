"""Turns pieces into tokens, a window of them at a time.

The tokens of cached pieces are staged. The other pieces are sought in the log, and those that it lacks go to the model
together. Then the two kinds of tokens are spliced. A `vocabulary` of None means byte-level BPE; Numba then compiles
only that branch.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.encoded import AFTER, BEFORE, INSTEAD, NO_TOKEN, Marks
from shardmill.tokenizer.kernels.caches import (
    Caches,
    copy,
    fetch_batch,
    fetch_directory,
    find_record,
    piece_digest,
    recall_hits,
    recall_record,
    record_piece,
    records,
)
from shardmill.tokenizer.kernels.intrinsics import prefetch
from shardmill.tokenizer.kernels.jit import helper, inline, kernel, signed, u
from shardmill.tokenizer.kernels.merge import TOGETHER, Workspace
from shardmill.tokenizer.kernels.runs import append_runs, divide, encode_runs
from shardmill.tokenizer.kernels.trie import token_at, walk
from shardmill.tokenizer.kernels.window import WINDOW, Window, span
from shardmill.tokenizer.kernels.words import append_word, merge_words
from shardmill.tokenizer.tables import BPE, Merges, Vocabulary


@helper
def _search_log(text: NDArray[np.uint8], misses: int, caches: Caches, window: Window) -> None:
    for miss in range(misses):
        start, stop = span(window, miss)
        window.digests[miss] = piece_digest(text, start, stop - start)
    for miss in range(misses):
        fetch_directory(caches, window.digests[miss])
    for miss in range(misses):
        window.records[miss] = find_record(caches, window.digests[miss])
    for miss in range(misses):
        prefetch(caches.log, window.records[miss])
    for miss in range(misses):
        start, stop = span(window, miss)
        if not records(caches, window.records[miss], text, start, stop - start):
            window.records[miss] = -1


@helper
def _append_misses(
    text: NDArray[np.uint8],
    misses: int,
    merges: Merges,
    wholes: NDArray[np.uint64],
    vocabulary: Vocabulary | None,
    caches: Caches,
    window: Window,
    work: Workspace,
    out: NDArray[Any],
    count: int,
) -> int:
    """Appends the window's tokens, up to those of its last miss."""
    _search_log(text, misses, caches, window)
    if vocabulary is None:
        encode_runs(divide(text, misses, merges, window, work), merges, wholes, caches, window, work)
    elif vocabulary.model == BPE:
        merge_words(text, misses, vocabulary, merges, window, work)
    run = staged = 0
    for miss in range(misses):
        copy(out, count, window.staged, staged, window.gaps[miss] - staged)
        count += window.gaps[miss] - staged
        staged, first = window.gaps[miss], count
        start, stop = span(window, miss)
        if window.records[miss] >= 0:
            count += recall_record(caches, window.records[miss], text, start, out, count)
            continue
        if vocabulary is None:
            run, count = append_runs(miss, run, merges, window, work, out, count)
            whole = token_at(walk(wholes, text, start, stop))
            if whole >= 0:
                out[first], count = whole, first + 1
        else:
            count = append_word(text, miss, vocabulary, merges, window, work, out, count)
        record_piece(caches, window.digests[miss], text, start, stop - start, out, first, count - first)
    return count


@inline
def _mark(token: int, out: NDArray[Any], count: int) -> int:
    out[count] = token
    return count + (token != NO_TOKEN)


@kernel
def encode_pieces(
    text: NDArray[np.uint8],
    cuts: NDArray[np.uint32],
    last_pieces: NDArray[np.int64],
    marks: Marks,
    merges: Merges,
    wholes: NDArray[np.uint64],
    vocabulary: Vocabulary | None,
    caches: Caches,
    window: Window,
    work: Workspace,
    out: NDArray[Any],
    count: int,
    ends: NDArray[np.int64],
) -> int:
    """Appends documents' tokens to `out[:count]`, with their marks.

    Document i has the pieces before `last_pieces[i]`, and `ends[i]` receives where its tokens end. A piece in the trie
    `wholes` is one token, whatever the merges say. `cuts` ends with AHEAD more copies of its last entry. `text` is
    readable for a VECTOR past that, and `out` has room for a token a byte, the prefixes, the marks and a VECTOR.
    """
    fetch_batch(text, cuts, 0, caches)
    piece = 0
    for document in range(len(last_pieces)):
        count = first = _mark(marks[document, BEFORE], out, count)
        while piece < last_pieces[document]:
            stop = min(last_pieces[document], piece + WINDOW)
            staged = misses = missed_bytes = 0
            while missed_bytes < TOGETHER:
                piece, staged = recall_hits(text, cuts, piece, stop, caches, window.staged, staged)
                if piece == stop:
                    break
                window.starts[u(misses)], window.stops[u(misses)] = cuts[u(piece)], cuts[u(piece + 1)]
                window.gaps[u(misses)] = staged
                misses += 1
                missed_bytes += max(1, signed(cuts[u(piece + 1)] - cuts[u(piece)]))
                piece += 1
            spliced = 0
            if misses:
                count = _append_misses(text, misses, merges, wholes, vocabulary, caches, window, work, out, count)
                spliced = window.gaps[misses - 1]
            copy(out, count, window.staged, spliced, staged - spliced)
            count += staged - spliced
        if marks[document, INSTEAD] != NO_TOKEN:
            count = _mark(marks[document, INSTEAD], out, first)
        count = ends[document] = _mark(marks[document, AFTER], out, count)
    return count
