"""Signatures of documents, and the matching of some that fit in memory. Outputs store signatures, so they are fixed."""

import hashlib
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from shardmill.curation.room import Room
from shardmill.hashing import random_keys
from shardmill.texts import Texts, buffers, padded

SHINGLE_WORDS = 5
HASHES = 128  # of each, a signature keeps one byte
CHANCE = 1 / 256  # that two unrelated bytes are equal
LEAST_RECALL = 0.9  # of pairs just at the threshold
ANY_SCOPE = 0

Signatures = NDArray[np.uint8]  # a row for each document


def _bytes_of(texts: Texts, places: NDArray[np.int64]) -> list[memoryview]:
    data, offsets = buffers(texts)
    view = data.data
    return [
        view[start:stop] for start, stop in zip(offsets[places].tolist(), offsets[places + 1].tolist(), strict=True)
    ]


def exact_signatures(texts: Texts) -> Signatures:
    digests = map(xxh3_128_digest, _bytes_of(texts, np.arange(len(texts))))
    return np.frombuffer(bytearray().join(digests), np.uint8).reshape(-1, 16)


_FACTORS, _OFFSETS = (random_keys(np.arange(HASHES), "minhash", name).astype(np.uint32) for name in "ab")


def minhash_signatures(texts: Texts) -> Signatures:
    """A text too short for one shingle gets a hash of its bytes, which only the same text shares."""
    from shardmill.curation.kernels.characters import folds
    from shardmill.curation.kernels.shingles import Permutations, sign

    signatures, counts = np.empty((len(texts), HASHES), np.uint8), np.empty(len(texts), np.int64)
    permutations = Permutations(_FACTORS | np.uint32(1), _OFFSETS, np.empty(HASHES, np.uint32))
    sign(*padded(texts), folds(), SHINGLE_WORDS, permutations, Room.of(texts).seen.hashes, signatures, counts)
    short = np.flatnonzero(counts == 0)
    digests = bytearray().join(hashlib.shake_128(text).digest(HASHES) for text in _bytes_of(texts, short))
    signatures[short] = np.frombuffer(digests, np.uint8).reshape(-1, HASHES)
    return signatures


class Method(NamedTuple):
    name: str  # minhash or exact
    threshold: float
    by_source: bool
    has_earlier: bool  # whether there are other outputs' documents, which every source is compared with

    def signatures(self, texts: Texts) -> Signatures:
        return exact_signatures(texts) if self.name == "exact" else minhash_signatures(texts)

    @property
    def size(self) -> int:
        """Of a signature."""
        return 16 if self.name == "exact" else HASHES

    @property
    def band_bytes(self) -> int:
        """The most with which two documents at the threshold are still likely to share a band."""
        sizes = (size for size in range(8, 4, -1) if (1 - self.threshold**size) ** (HASHES // size) < 1 - LEAST_RECALL)
        return 8 if self.name == "exact" else next(sizes, 4)

    @property
    def bands(self) -> int:
        return 1 if self.name == "exact" else HASHES // self.band_bytes

    @property
    def least_equal(self) -> int:
        return (
            self.size if self.name == "exact" else math.ceil(HASHES * (self.threshold + (1 - self.threshold) * CHANCE))
        )

    def similarity(self, equal: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.round((equal / self.size - CHANCE) / (1 - CHANCE), 3)

    def scope(self, source: str) -> int:
        return xxh3_64_intdigest(source.encode(errors="replace")) >> 1 if self.by_source else ANY_SCOPE

    def keys(self, signatures: Signatures, scopes: NDArray[np.int64]) -> NDArray[np.uint64]:
        """A row for each document: its bands in its own scope, and then, if that is needed, in the scope of all."""
        from shardmill.curation.kernels.match import band_keys

        sets = [scopes, np.full_like(scopes, ANY_SCOPE)][: 1 + (self.by_source and self.has_earlier)]
        keys = np.empty((len(sets), len(signatures), self.bands), np.uint64)
        for salts, own in zip(sets, keys, strict=True):
            band_keys(signatures, salts.astype(np.uint64), self.band_bytes, own)
        return np.concatenate(keys, axis=1) if len(sets) > 1 else keys[0]


class Matched:
    """Documents in their order, of which the first `settled` are known to be kept."""

    def __init__(self, method: Method, signatures: Signatures, scopes: NDArray[np.int64], settled: int) -> None:
        from shardmill.curation.kernels.match import Kept, match

        keys, count = method.keys(signatures, scopes), len(signatures)
        slots = np.zeros(1 << (3 * count * method.bands // 2).bit_length(), np.int32)
        self._kept, self._width = Kept(slots, np.zeros(keys.size + 1, np.int32), keys.reshape(-1)), keys.shape[1]
        self._met, self._found = np.zeros(count, bool), np.empty(count, np.int64)
        self.twins, self.equal = np.empty(count, np.int64), np.zeros(count, np.int64)
        if count:
            match(signatures, self._kept, method.bands, settled, method.least_equal, self.twins, self.equal)

    def kept_under(self, keys: NDArray[np.uint64]) -> NDArray[np.int64]:
        """The documents that a later one with these keys has to be compared with."""
        from shardmill.curation.kernels.match import find_kept

        return np.sort(self._found[: find_kept(self._kept, self._width, keys, self._met, self._found)])
