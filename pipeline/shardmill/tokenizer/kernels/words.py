"""The models that work on characters, for a window's unknown pieces."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.caches import copy
from shardmill.tokenizer.kernels.jit import helper, inline, signed, u
from shardmill.tokenizer.kernels.merge import SHORT, Workspace, merge_long, merge_runs, unlink
from shardmill.tokenizer.kernels.models import likeliest, spell, whole_word, word_pieces
from shardmill.tokenizer.kernels.strings import past_space, same_bytes
from shardmill.tokenizer.kernels.window import Window, span
from shardmill.tokenizer.tables import BPE, UNIGRAM, WORD_PIECE, Merges, Vocabulary


@inline
def _lay_out(vocabulary: Vocabulary, text: NDArray[np.uint8], start: int, stop: int, work: Workspace) -> int:
    """Puts the piece's word into the workspace, and returns its size."""
    if vocabulary.drops_space:
        start = past_space(text, start, stop)
    size = vocabulary.prefix_size
    if start == stop or (stop - start >= size and same_bytes(text, start, vocabulary.prefix, 0, size)):
        size = 0
    copy(work.text, 0, vocabulary.prefix, 0, size)
    copy(work.text, size, text, start, stop - start)
    return size + stop - start


@inline
def _is_merged_ahead(vocabulary: Vocabulary, size: int) -> bool:
    return vocabulary.model == BPE and size + vocabulary.prefix_size < SHORT


@helper
def merge_words(
    text: NDArray[np.uint8], misses: int, vocabulary: Vocabulary, merges: Merges, window: Window, work: Workspace
) -> None:
    """BPE merges the short words together, each as the run that has its miss's number."""
    size = 0
    for miss in range(misses):
        start, stop = span(window, miss)
        if window.records[miss] < 0 and _is_merged_ahead(vocabulary, stop - start):
            size = spell(vocabulary, work, _lay_out(vocabulary, text, start, stop, work), size)
        work.runs[u(miss + 1)] = size
    merge_runs(work, merges, misses)
    count = 0
    for miss in range(misses):
        count = window.ends[miss] = unlink(work, work.runs[u(miss)], work.runs[u(miss + 1)], window.tokens, count)


@helper
def append_word(
    text: NDArray[np.uint8],
    miss: int,
    vocabulary: Vocabulary,
    merges: Merges,
    window: Window,
    work: Workspace,
    out: NDArray[Any],
    count: int,
) -> int:
    start, stop = span(window, miss)
    if _is_merged_ahead(vocabulary, stop - start):
        first = signed(window.ends[miss - 1]) if miss else 0
        copy(out, count, window.tokens, first, window.ends[miss] - first)
        return count + window.ends[miss] - first
    size = _lay_out(vocabulary, text, start, stop, work)
    if not size:
        return count
    if vocabulary.model == BPE:
        return merge_long(work, merges, spell(vocabulary, work, size, 0), out, count)
    if vocabulary.model == UNIGRAM:
        return count + likeliest(vocabulary, work, window.scores, size, out[count:])
    if vocabulary.model == WORD_PIECE:
        return count + word_pieces(vocabulary, work, size, out[count:])
    return count + whole_word(vocabulary, work, size, out[count:])
