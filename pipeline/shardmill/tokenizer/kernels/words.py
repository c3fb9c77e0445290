"""Turns pieces into tokens for the models that work on characters: from the caches, or else one word at a time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.caches import (
    Caches,
    copy,
    fetch_batch,
    find_record,
    piece_digest,
    recall_hits,
    recall_record,
    record_piece,
    records,
)
from shardmill.tokenizer.kernels.jit import helper, inline, kernel, signed, u
from shardmill.tokenizer.kernels.merge import Workspace
from shardmill.tokenizer.kernels.models import likeliest, merged_characters, whole_word, word_pieces
from shardmill.tokenizer.kernels.strings import past_space, same_bytes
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


@helper
def _encode_word(
    vocabulary: Vocabulary, merges: Merges, work: Workspace, best: NDArray[np.float64], size: int, out: NDArray[Any]
) -> int:
    if vocabulary.model == BPE:
        return merged_characters(vocabulary, merges, work, size, out)
    if vocabulary.model == UNIGRAM:
        return likeliest(vocabulary, work, best, size, out)
    if vocabulary.model == WORD_PIECE:
        return word_pieces(vocabulary, work, size, out)
    return whole_word(vocabulary, work, size, out)


@kernel
def encode_words(
    text: NDArray[np.uint8],
    cuts: NDArray[np.uint32],
    last_pieces: NDArray[np.int64],
    begin: int,
    end: int,
    vocabulary: Vocabulary,
    merges: Merges,
    caches: Caches,
    work: Workspace,
    best: NDArray[np.float64],
    found: NDArray[Any],
    out: NDArray[Any],
    count: int,
    ends: NDArray[np.int64],
) -> int:
    """As `encode_pieces`. `best` and `found` are as long as the workspace, and `out` has room for the prefixes too."""
    fetch_batch(text, cuts, 0, caches)
    piece = 0
    for document in range(len(last_pieces)):
        if begin >= 0:
            out[count] = begin
            count += 1
        while True:
            piece, count = recall_hits(text, cuts, piece, last_pieces[document], caches, out, count)
            if piece == last_pieces[document]:
                break
            start, stop = signed(cuts[u(piece)]), signed(cuts[u(piece + 1)])
            digest = piece_digest(text, start, stop - start)
            record = find_record(caches, digest)
            if records(caches, record, text, start, stop - start):
                tokens = recall_record(caches, record, text, start, out, count)
            else:
                size = _lay_out(vocabulary, text, start, stop, work)
                tokens = _encode_word(vocabulary, merges, work, best, size, found) if size else 0
                record_piece(caches, digest, text, start, stop - start, found, 0, tokens)
                copy(out, count, found, 0, tokens)
            count += tokens
            piece += 1
        if end >= 0:
            out[count] = end
            count += 1
        ends[document] = count
    return count
