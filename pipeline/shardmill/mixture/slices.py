"""Slices: runs of a part's documents, which are all that the planner knows of them.

A part's documents stand in the order of their keys, and so in bands. A pool is used band by band, through all of its
parts. So any beginning of it is a fair sample, which a longer one contains.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.texts import starts_of

SLICE = np.dtype([(name, "<u4") for name in ("part", "first", "documents", "tokens", "tag")])
SLICES_PER_SHARD = 256
# Where each band starts, as a share of all keys. The first ones are narrow, so that a small sample is even too.
BAND_STARTS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, *range(64, 4096, 64), 4096]) / 4096
BANDS = range(len(BAND_STARTS) - 1)
# A tag is the number of a group, a bit that marks a document's later copies, and a band.
GROUP_SHIFT, IS_COPY, BAND_MASK = 8, 0x80, 0x7F

Slices = NDArray[Any]
Numbers = NDArray[np.int64]
NO_SLICES = np.zeros(0, SLICE)


def total(slices: Slices, field: str = "tokens") -> int:
    return int(slices[field].sum(dtype=np.int64))


def ends(slices: Slices) -> Numbers:
    return np.cumsum(slices["tokens"], dtype=np.int64)


def joined(some: Sequence[Slices]) -> Slices:
    filled = [one for one in some if len(one)]
    return np.concatenate(filled, dtype=SLICE, casting="no") if len(filled) > 1 else next(iter(filled), NO_SLICES)


def band_of(keys: NDArray[np.uint64]) -> Numbers:
    return np.searchsorted(BAND_STARTS * 4096, keys >> np.uint64(52), "right") - 1


def by_band(slices: Slices) -> Slices:
    return slices[np.argsort(slices["tag"] & BAND_MASK, kind="stable")]


def originals(slices: Slices) -> int:
    """The documents that are no later copy."""
    return total(slices[slices["tag"] & IS_COPY == 0], "documents")


def cut_into_slices(lengths: NDArray[Any], tags: NDArray[Any], step: int) -> Slices:
    """Of one part. A slice ends with its tag, and with each document that reaches a multiple of `step`, if given."""
    starts, is_last = starts_of(lengths), np.diff(tags.astype(np.int64), append=-1) != 0
    edges = np.append(0, np.flatnonzero(is_last | (np.diff(starts // step) > 0) if step else is_last) + 1)
    slices = np.zeros(len(edges) - 1, SLICE)
    slices["first"], slices["documents"], slices["tokens"] = edges[:-1], np.diff(edges), np.diff(starts[edges])
    slices["tag"] = tags[edges[:-1]]
    return slices


def split(one: Slices, documents: int, tokens: int) -> tuple[Slices, Slices]:
    """A single slice's first documents, and the others. Neither is a slice if it has none."""
    head, rest = one.copy(), one.copy()
    head["documents"], head["tokens"] = documents, tokens
    rest["first"] += documents
    rest["documents"] -= documents
    rest["tokens"] -= tokens
    return head[head["documents"] > 0], rest[rest["documents"] > 0]


def merged(slices: Slices) -> Slices:
    """One slice for each part. Those of a part must adjoin."""
    slices = slices[np.lexsort((slices["first"], slices["part"]))]
    heads = np.unique(slices["part"], return_index=True)[1]
    whole = slices[heads]
    for field in ("documents", "tokens") if len(heads) else ():
        whole[field] = np.add.reduceat(slices[field], heads)
    return whole


def documents_in(slices: Slices) -> tuple[Numbers, Numbers]:
    """For each document, its slice's place and its own number in its part."""
    places = np.repeat(np.arange(len(slices)), slices["documents"])
    return places, (slices["first"] - starts_of(slices["documents"])[:-1])[places] + np.arange(len(places))
