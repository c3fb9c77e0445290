"""Packs documents into rows, a group of slices at a time.

The planner learns only how many rows each group fills. A shard packs its groups again, which needs only their lengths.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardmill.hashing import permutation
from shardmill.mixture.slices import NO_SLICES, Numbers, Slices, ends, joined, total
from shardmill.texts import starts_of

GROUP_ROWS = 1024
LEAST_GROUP_TOKENS, MOST_GROUP_TOKENS = 1 << 21, 1 << 25


class Pieces(NamedTuple):
    """A group's documents, of which those longer than a row are divided, in their order."""

    documents: Numbers
    starts: Numbers  # in their documents
    sizes: Numbers
    rows: Numbers
    row_count: int


def pack(lengths: Numbers, length: int, seed: tuple[int | str, ...] | None = None) -> Pieces:
    """The longest go first. Rows are then put in a seeded order, or else in that of their first documents."""
    from shardmill.tokenizer.kernels.pack import best_fit

    counts = -(-lengths // length)
    documents = np.repeat(np.arange(len(lengths)), counts)
    starts = (np.arange(len(documents)) - starts_of(counts)[documents]) * length
    sizes = np.minimum(length, lengths[documents] - starts)
    order, (below, found, rows) = np.argsort(-sizes, kind="stable"), np.empty((3, len(sizes)), np.int64)
    count = best_fit(sizes[order], np.full(length + 1, -1), np.zeros(length // 64 + 1, np.uint64), below, found)
    rows[order] = found
    places = (
        permutation(count, "rows", *seed) if seed else np.argsort(np.argsort(np.unique(rows, return_index=True)[1]))
    )
    return Pieces(documents, starts, sizes, places[rows], count)


def _group_tokens(length: int) -> int:
    return min(MOST_GROUP_TOKENS, max(LEAST_GROUP_TOKENS, GROUP_ROWS * length))


def most_group_tokens(length: int) -> int:
    """With its padding, which may be half of each row; but for a document that is larger by itself."""
    return 3 * _group_tokens(length)


def groups_of(stream: Iterable[Slices], length: int) -> Iterator[list[Slices]]:
    """As they become whole. What is left at the end joins the last one, if it is little."""
    size, held = _group_tokens(length), NO_SLICES
    for slices in stream:
        held, groups = joined([held, slices]), []
        while total(held) >= 1.5 * size:
            count = int(np.searchsorted(ends(held), size)) + 1
            groups.append(held[:count])
            held = held[count:]
        if groups:
            yield groups
    if len(held):
        yield [held]


def in_rows(group: Slices, rows: int, length: int) -> Slices:
    """As a section takes it."""
    packed = group.copy()
    packed["tokens"] = 0
    packed["tokens"][0] = rows * length
    return packed
