"""Byte-level BPE of whole texts: owns the buffers that the encode kernel works in."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.texts import Texts, buffers, pooled, untouched
from shardmill.tokenizer.kernels.caches import KEY_MASKS, LONG_TOKENS, RING, SLOT, Caches
from shardmill.tokenizer.kernels.encode import AHEAD, MISSED_BYTES, WINDOW, Window, encode_pieces
from shardmill.tokenizer.kernels.intrinsics import VECTOR
from shardmill.tokenizer.kernels.merge import SHORT, Workspace
from shardmill.tokenizer.pattern.machine import Machine
from shardmill.tokenizer.splitter import SPAN_BYTES, Splitter
from shardmill.tokenizer.tables import Lexicon, Merges

CACHE_SLOTS = 1 << 20  # of 64 bytes
PIECES_PER_LONG_SLOT = 64
HUGE_PAGE = 2 << 20


def _zeros(count: int, dtype: Any) -> NDArray[Any]:
    """Aligned, so that a slot is one cache line and a large table can lie in huge pages."""
    size = count * np.dtype(dtype).itemsize
    alignment = HUGE_PAGE if size >= HUGE_PAGE else SLOT
    raw = np.zeros(size + alignment, np.uint8)
    skip = -raw.ctypes.data % alignment
    return raw[skip : skip + size].view(dtype)


def _caches(slots: int, dtype: Any) -> Caches:
    pieces = _zeros(slots * SLOT, np.uint8)
    pieces[:VECTOR] = 0xFF
    pieces[0] = 0  # so that it is no piece's key either
    long = max(1, slots // PIECES_PER_LONG_SLOT)
    return Caches(
        pieces=pieces.view(dtype),
        long_hashes=np.zeros(long, np.uint64),
        long_texts=_zeros(long * SHORT + VECTOR, np.uint8),
        long_tokens=_zeros(long * LONG_TOKENS, dtype),
        key_masks=KEY_MASKS.reshape(-1),
        keys=_zeros((RING + 1) * VECTOR, np.uint8),
        slots=np.zeros(RING + 1, np.uint64),
    )


def _room(size: int, dtype: Any) -> tuple[Window, Workspace]:
    """For texts of up to `size` bytes. Only as much is touched as the longest piece needs."""
    size += SHORT

    def array(kind: Any, count: int = size) -> NDArray[Any]:
        return untouched(count, kind)

    pieces, gaps, ends = (array(np.int64, MISSED_BYTES) for _ in range(3))
    window = Window(array(dtype, WINDOW * LONG_TOKENS), pieces, gaps, ends, array(dtype), array(np.uint8))
    lists = (array(np.int32) for _ in range(5))
    return window, Workspace(array(np.uint8), array(np.uint32), array(np.uint32, size + size // 8), *lists)


class Bpe:
    """For one thread at a time."""

    def __init__(
        self, machines: Sequence[Machine], merges: Merges, wholes: Lexicon, dtype: Any, slots: int = CACHE_SLOTS
    ) -> None:
        self._splitter = Splitter(machines)
        self._merges = merges
        self._wholes = wholes
        self._caches = _caches(slots, dtype)
        self._room = _room(SPAN_BYTES, dtype)

    def encode(
        self, texts: Texts, begin: int = -1, end: int = -1, dtype: Any = None
    ) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """All ids, and where each text's ids end. `begin` and `end`, unless negative, stand around each text."""
        offsets, narrow = buffers(texts)[1], self._caches.pieces.dtype
        out = pooled(offsets[-1] - offsets[0] + 2 * len(texts) + VECTOR, dtype or narrow)
        ends = np.empty(len(texts), np.int64)
        count = 0
        for first, text, bounds, cuts in self._splitter.split(texts, AHEAD):
            room = self._room if bounds[-1] <= SPAN_BYTES else _room(int(bounds[-1]), narrow)
            last_pieces = np.searchsorted(cuts, bounds[1:])
            count = encode_pieces(
                text,
                cuts,
                last_pieces,
                begin,
                end,
                self._merges,
                self._wholes,
                self._caches,
                *room,
                out,
                count,
                ends[first:],
            )
        return out[:count], ends
