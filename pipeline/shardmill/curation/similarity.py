"""Finds the pairs of similar documents among some that fit in memory."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from shardmill.curation.minhash import HASHES, Signatures, exact_signatures, minhash_signatures, whole_digests
from shardmill.sources.view import Documents
from shardmill.texts import Texts, buffers, untouched

if TYPE_CHECKING:
    from shardmill.curation.kernels.match import Buckets, Signed

CHANCE = 1 / 256  # that two unrelated bytes are equal
LEAST_RECALL = 0.9  # of pairs just at the threshold
Numbers = NDArray[np.int64]
Keys = NDArray[np.uint64]


class Method(NamedTuple):
    name: str  # minhash or exact
    threshold: float
    by_source: bool
    has_earlier: bool  # whether there are other outputs' documents, which every source is compared with

    def signatures(self, batch: Documents) -> Signatures:
        return exact_signatures(batch) if self.name == "exact" else minhash_signatures(batch)

    @property
    def band_bytes(self) -> int:
        """The most with which two documents at the threshold are still likely to share a band."""
        sizes = (size for size in range(8, 4, -1) if (1 - self.threshold**size) ** (HASHES // size) < 1 - LEAST_RECALL)
        return next(sizes, 4)

    def scope(self, source: str) -> int:
        """0 is that of all."""
        return xxh3_64_intdigest(source.encode(errors="replace")) >> 1 if self.by_source else 0

    def signed(self, signatures: Texts, scopes: Numbers) -> "Signed":
        from shardmill.curation.kernels.match import IS_STRICT, Signed

        data, offsets = buffers(signatures)
        size = 0 if self.name == "exact" else HASHES
        hashes, marks = np.empty((len(scopes), size), np.uint8), np.zeros((len(scopes), 16), np.uint8)
        lengths = np.diff(offsets)
        edges = [0, *(np.flatnonzero(np.diff(lengths)) + 1).tolist(), len(scopes)]
        for first, stop in itertools.pairwise(edges if len(scopes) else []):  # older outputs' have no marks
            rows = data[offsets[first] : offsets[stop]].reshape(stop - first, -1)
            hashes[first:stop], marks[first:stop, : rows.shape[1] - size] = rows[:, :size], rows[:, size:]
        wholes, wordings = (np.ascontiguousarray(one) for one in marks.view("<u8").T)
        if size:
            wholes[lengths == size] = whole_digests(hashes[lengths == size])
        return Signed(hashes, wholes, wordings if size else wordings | np.uint64(IS_STRICT), scopes.copy())

    def keys(self, signed: "Signed") -> Iterator[Keys]:
        """For each kind of key, every document's: in its own scope and then, if that is needed, in that of all."""
        from shardmill.curation.kernels.match import band_keys

        salts = [signed.scopes.view(np.uint64), np.zeros(len(signed.scopes), np.uint64)]
        width, size = self.band_bytes, signed.hashes.shape[1]
        for salt in salts[: 1 + (self.by_source and self.has_earlier)]:
            yield signed.wholes ^ salt
            if size:
                yield np.where(signed.wordings, signed.wordings, ~signed.wholes) ^ salt
            for first in range(0, size - width + 1, width):
                band_keys(signed.hashes, salt, first, first + width, keys := np.empty_like(salt))
                yield keys

    def scores(self, signed: "Signed", documents: Numbers, partners: Numbers) -> NDArray[np.float64]:
        if self.name == "exact":
            return np.ones(len(documents))
        equal = np.zeros(len(documents))
        for first in range(0, len(documents), step := 1 << 16):
            one, other = documents[first : first + step], partners[first : first + step]
            equal[first : first + step] = np.count_nonzero(signed.hashes[one] == signed.hashes[other], axis=1)
        equal[signed.wholes[documents] == signed.wholes[partners]] = HASHES
        return np.round((equal / HASHES - CHANCE) / (1 - CHANCE), 3)


def tags_of(signed: "Signed") -> NDArray[np.uint32]:
    """The same for documents that count as one in a crowd."""
    return (np.where(signed.wordings, signed.wordings, signed.wholes) >> np.uint64(32)).astype(np.uint32)


def buckets_of(keys: Keys) -> "Buckets":
    """Of the places that share a key with another."""
    from shardmill.curation.kernels.match import Buckets

    order = np.argsort(keys)
    goes_on = np.diff(keys[order]) == 0
    is_follower, is_followed = np.append(False, goes_on)[: len(keys)], np.append(goes_on, False)[: len(keys)]
    shared = is_follower | is_followed
    opens = ~is_follower[shared]
    members = np.sort(np.cumsum(opens) << 32 | order[shared]) & 0xFFFFFFFF
    return Buckets(members, np.append(np.flatnonzero(opens), len(members)))


def room_for_heads() -> Numbers:
    from shardmill.curation.kernels.match import CROWD

    return np.empty(CROWD, np.int64)


def distinct(values: NDArray[Any]) -> NDArray[Any]:
    """As `np.unique`, which is slower at this size."""
    values = np.sort(values)
    return values[np.append(True, values[1:] != values[:-1])[: len(values)]]


def similar_pairs(method: Method, signed: "Signed", first: int, stop: int) -> tuple[Numbers, Numbers]:
    """In order: each document from `first` to `stop`, with each earlier one that it was found to be like."""
    from shardmill.curation.kernels.match import NEAR, find_pairs, mark_common

    tags, heads, (count, size) = tags_of(signed), room_for_heads(), signed.hashes.shape
    all_buckets = [buckets_of(keys) for keys in method.keys(signed)]
    common = untouched(count * size + 1, bool)[:-1].reshape(count, size)
    for buckets in all_buckets:
        mark_common(signed.hashes, buckets, tags, heads, np.zeros((size, 256), np.uint8), common)
    pairs, room = np.zeros(0, np.int64), untouched(2 * NEAR * count + 1, np.int64)
    share = method.threshold + (1 - method.threshold) * CHANCE
    for buckets in all_buckets:
        found = find_pairs(signed, buckets, tags, common, share, first, stop, heads, room)
        pairs = distinct(np.append(pairs, room[:found]))
    return pairs >> 32, pairs & 0xFFFFFFFF
