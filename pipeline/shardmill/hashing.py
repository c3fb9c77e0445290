"""Fingerprints and seeded orders. All of it is integer arithmetic that no library version can change."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

T = TypeVar("T")

WORD = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15
FEISTEL_ROUNDS = 6
STEP = 1 << 16


def fingerprint(*values: Any) -> str:
    """128 bits, in hex, that name some JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def _key(*seed: int | str) -> int:
    return int(fingerprint(*seed)[:16], 16)


def _mixed(value: Any, key: int) -> Any:
    """SplitMix64, of a Python integer or an array of uint64."""
    value = (value * GOLDEN + key) & WORD
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & WORD
    value = (value ^ value >> 27) * 0x94D049BB133111EB & WORD
    return value ^ value >> 31


def random_keys(numbers: ArrayLike, *seed: int | str) -> NDArray[np.uint64]:
    """One well-mixed key for each number. Distinct numbers get distinct keys, so sorting by them has no ties."""
    keys, key = np.array(numbers, np.uint64, ndmin=1), _key(*seed)
    for start in range(0, len(keys), STEP):
        keys[start : start + STEP] = _mixed(keys[start : start + STEP], key)
    return keys


def permutation(size: int, *seed: int | str) -> NDArray[np.int64]:
    """The numbers below `size` in a seeded order."""
    return np.argsort(random_keys(np.arange(size), *seed))


class LazyPermutation:
    """A seeded order of the numbers below `size` that takes no memory.

    A Feistel network permutes the enclosing power of four; a result past `size` goes through it again.
    """

    def __init__(self, size: int, *seed: int | str) -> None:
        self.size = size
        self._half = max(2, ((size - 1).bit_length() + 1) // 2)
        self._keys = [_key(number, *seed) for number in range(FEISTEL_ROUNDS)]

    def _step(self, value: Any) -> Any:
        mask = (1 << self._half) - 1
        left, right = value >> self._half, value & mask
        for key in self._keys:
            left, right = right, (left + _mixed(right, key)) & mask
        return left << self._half | right

    def __call__(self, places: Any) -> Any:
        """The number at a place, or an array of those at an array of places."""
        if isinstance(places, int):
            while (places := self._step(places)) >= self.size:
                pass
            return places
        values = np.array(places, np.uint64)
        pending = np.arange(len(values))
        while len(pending):
            values[pending] = self._step(values[pending])
            pending = pending[values[pending] >= self.size]
        return values.astype(np.int64)


def evenly(items: Sequence[T]) -> list[T]:
    """The items in an order whose every beginning is spread evenly over them: by multiples of the golden ratio."""
    places = np.arange(1, len(items) + 1, dtype=np.uint64) * np.uint64(GOLDEN)
    return [items[at] for at in np.argsort(places)]


def chances(keys: ArrayLike, *seed: int | str) -> NDArray[np.float64]:
    """For each key, a number from 0 to below 1."""
    return (random_keys(keys, *seed) >> np.uint64(11)) / 2**53
