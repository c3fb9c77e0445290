"""Fingerprints and seeded orders. All of it is integer arithmetic that no library version can change."""

import hashlib
import json
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

FEISTEL_ROUNDS = 6


def fingerprint(*values: Any) -> str:
    """128 bits, in hex, that name some JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def random_keys(numbers: ArrayLike, *seed: int | str) -> NDArray[np.uint64]:
    """One well-mixed key for each number. Distinct numbers get distinct keys, so sorting by them has no ties."""
    keys = np.array(numbers, np.uint64, ndmin=1)
    keys *= np.uint64(0x9E3779B97F4A7C15)
    keys += np.uint64(int(fingerprint(*seed)[:16], 16))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64's finaliser
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    keys ^= keys >> np.uint64(31)
    return keys


def permutation(size: int, *seed: int | str) -> NDArray[np.int64]:
    """The numbers below `size` in a seeded order."""
    return np.argsort(random_keys(np.arange(size), *seed))


def permute(positions: ArrayLike, size: int, *seed: int | str) -> NDArray[np.int64]:
    """Chosen entries of a seeded order of the numbers below `size`, without building that order.

    A Feistel network permutes the enclosing power of four; a result past `size` goes through it again.
    """
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = np.array(positions, np.uint64, ndmin=1)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for number in range(FEISTEL_ROUNDS):
            left, right = right, left ^ (random_keys(right, number, *seed) & mask)
        values[pending] = left << half | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
