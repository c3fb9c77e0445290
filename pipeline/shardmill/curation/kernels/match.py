"""Decides, in order, which documents are kept: those that are like no kept one with which they share a band."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.intrinsics import prefetch
from shardmill.tokenizer.kernels.jit import inline, kernel, signed, u
from shardmill.tokenizer.kernels.strings import mix

MOST_COMPARED = 128  # kept documents for each value of a band, so that a template which many share costs linear time
AHEAD = 4  # documents


class Kept(NamedTuple):
    """An entry is a band of a kept document: the document's number times the keys' width, plus the band's, plus one."""

    slots: NDArray[np.int32]  # open-addressed, a power of two: the first entry with a key
    following: NDArray[np.int32]  # by entry: the next with the same key
    keys: NDArray[np.uint64]  # by entry, less one


@kernel
def band_keys(signatures: NDArray[np.uint8], salts: NDArray[np.uint64], width: int, keys: NDArray[np.uint64]) -> None:
    for document in range(len(signatures)):
        for band in range(keys.shape[1]):
            value = u(0)
            for at in range(band * width, (band + 1) * width):
                value = value << u(8) | u(signatures[document, at])
            keys[document, band] = mix(mix(salts[document], u(band + 1)), value) | u(1)


@inline
def _home(kept: Kept, key: Any) -> Any:
    return key >> u(32) & u(len(kept.slots) - 1)


@inline
def _slot(kept: Kept, key: Any) -> Any:
    slot = _home(kept, key)
    while kept.slots[slot] and kept.keys[u(kept.slots[slot] - 1)] != key:
        slot = slot + u(1) & u(len(kept.slots) - 1)
    return slot


@inline
def _equal_bytes(signatures: NDArray[np.uint8], one: int, other: int) -> int:
    left, right, count = signatures[one], signatures[other], 0
    for at in range(len(left)):
        count += left[u(at)] == right[u(at)]
    return count


@inline
def _keep(kept: Kept, entry: int) -> None:
    slot = _slot(kept, kept.keys[u(entry - 1)])
    last, length = kept.slots[slot], 1
    if not last:
        kept.slots[slot] = entry
        return
    while kept.following[u(last)]:
        last, length = kept.following[u(last)], length + 1
    if length < MOST_COMPARED:
        kept.following[u(last)] = entry


@kernel
def match(
    signatures: NDArray[np.uint8],
    kept: Kept,
    bands: int,
    settled: int,
    least: int,
    twins: NDArray[np.int64],
    equal: NDArray[np.int64],
) -> None:
    """The first `settled` documents are kept. Another's twin is the first kept one with `least` equal bytes, or -1.

    A document looks for twins under all of its keys, and can be found under the first `bands` of them.
    """
    width = len(kept.keys) // len(signatures)
    for document in range(len(signatures)):
        for at in range((document + AHEAD) * width, min(len(kept.keys), (document + AHEAD + 1) * width)):
            prefetch(kept.slots, _home(kept, kept.keys[u(at)]))
        twin = document
        for at in range(document * width, (document + (document >= settled)) * width):
            entry = signed(kept.slots[_slot(kept, kept.keys[u(at)])])
            while entry and (entry - 1) // width < twin:
                count = _equal_bytes(signatures, document, (entry - 1) // width)
                if count >= least:
                    twin, equal[document] = (entry - 1) // width, count
                entry = signed(kept.following[u(entry)])
        twins[document] = twin if twin < document else -1
        for band in range(bands if twin == document else 0):
            _keep(kept, document * width + band + 1)


@kernel
def find_kept(kept: Kept, width: int, keys: NDArray[np.uint64], met: NDArray[np.bool_], out: NDArray[np.int64]) -> int:
    """Lists, once each, the kept documents that can be found under some keys. Returns their number."""
    count = 0
    for key in keys:
        entry = signed(kept.slots[_slot(kept, key)])
        while entry:
            document = (entry - 1) // width
            if not met[document]:
                met[document], out[count], count = True, document, count + 1
            entry = signed(kept.following[u(entry)])
    for at in range(count):
        met[out[at]] = False
    return count
