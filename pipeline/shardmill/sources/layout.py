"""A document as stretches of text with special tokens between them, which is how joining and `fim` lay it out."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.hashing import chances
from shardmill.sources.view import Documents, Fim
from shardmill.texts import (
    Texts,
    buffers,
    character_starts,
    from_buffers,
    hashes_of,
    integers,
    sizes,
    starts_of,
    take,
)

LAYOUT = "shardmill layout"  # a column: for each document, a list of its segments
NONE = -1
Numbers = NDArray[np.int64]


class Layout(NamedTuple):
    """With an entry for each segment. No token reaches from one into another."""

    texts: Texts
    ids: Texts  # of its file
    owners: Numbers  # its document's place
    tokens: Numbers  # before it, or NONE
    addresses: Numbers  # of the file that it opens, or NONE
    leads: Numbers  # its bytes before the file's own text, or NONE if it has none of that
    tails: Numbers  # and after

    def to_column(self) -> Any:
        """The texts are the documents' own, so only their sizes are kept."""
        fields = [integers(sizes(self.texts)), self.ids, *map(integers, self[3:])]
        return pa.LargeListArray.from_arrays(integers(self.bounds), pa.StructArray.from_arrays(fields, list("abcdef")))

    @classmethod
    def of(cls, batch: Documents, places: Numbers) -> "Layout":
        """Of some documents, which may be named several times."""
        texts, count = take(batch.texts, places), len(places)
        if LAYOUT not in batch.columns:
            none, zeros = np.full(count, NONE), np.zeros(count, np.int64)
            return cls(texts, pa.nulls(count, pa.large_string()), np.arange(count), none, none, zeros, zeros)
        lists = take(batch.columns[LAYOUT], places)
        lengths, ids, *numbers = lists.flatten().flatten()
        owners = np.repeat(np.arange(count), lists.value_lengths().to_numpy())
        texts = from_buffers(buffers(texts)[0], starts_of(lengths.to_numpy()))
        return cls(texts, ids, owners, *(one.to_numpy() for one in numbers))

    @property
    def bounds(self) -> Numbers:
        """Of the documents, among the segments."""
        return starts_of(np.bincount(self.owners))

    @property
    def documents(self) -> Texts:
        data, offsets = buffers(self.texts)
        return from_buffers(data, offsets[self.bounds])


def _cuts(layout: Layout, keys: NDArray[np.uint64], is_cut: NDArray[np.bool_]) -> Numbers:
    """For each segment: its start and two places between characters; and then the end of all."""
    data, offsets = buffers(layout.texts)
    low, high = offsets[:-1] + layout.leads, offsets[1:] - layout.tails
    drawn = np.sort([low + (chances(keys, side) * (high - low + 1)).astype(np.int64) for side in "ab"], axis=0)
    places = np.where(is_cut, character_starts(data, drawn, offsets[-1]), offsets[1:])
    return np.append(np.stack([offsets[:-1], *places], axis=1), offsets[-1])


def with_fim(layout: Layout, fim: Fim, tokens: list[int], copies: Numbers) -> Layout:
    """Moves the middle of some files to their ends. `copies` says which copy each document is."""
    keys, count = hashes_of(layout.texts) + copies[layout.owners].astype(np.uint64), len(layout.owners)
    is_cut = (layout.leads != NONE) & (chances(keys, "fim") < fim.rate)
    is_spm = is_cut & (chances(keys, "spm") < fim.spm_rate)
    thirds = from_buffers(buffers(layout.texts)[0], _cuts(layout, keys, is_cut))  # prefix, middle, suffix
    order = np.where(is_spm[:, None], [2, 0, 1], [0, 2, 1]) + 3 * np.arange(count)[:, None]
    data, offsets = buffers(take(thirds, order.ravel()))
    # A segment that is cut becomes four. Its own token stands before an empty one.
    starts = offsets[np.where(is_spm[:, None], [0, 0, 0, 1], [0, 0, 1, 2]) + 3 * np.arange(count)[:, None]]
    places, slots = np.nonzero(is_cut[:, None] | (np.arange(4) == 0))
    none = np.full(len(places), NONE)
    return Layout(
        from_buffers(data, np.append(starts[places, slots], offsets[-1])),
        take(layout.ids, places),
        layout.owners[places],
        np.where(slots == 0, layout.tokens[places], np.array([NONE, *tokens])[slots]),
        np.where(slots == 0, layout.addresses[places], NONE),
        none,
        none,
    )
