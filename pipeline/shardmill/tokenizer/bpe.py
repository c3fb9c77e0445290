"""Byte-level BPE of whole texts: owns the buffers that the encode kernel works in."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.texts import Texts, buffers, pooled
from shardmill.tokenizer.kernels import encode
from shardmill.tokenizer.kernels.intrinsics import VECTOR
from shardmill.tokenizer.kernels.merge import SHORT, Workspace
from shardmill.tokenizer.pattern.machine import Machine
from shardmill.tokenizer.splitter import SPAN_BYTES, Splitter
from shardmill.tokenizer.tables import Lexicon, Merges

CACHE_SLOTS = 1 << 20  # of 64 bytes
PIECES_PER_RUN_SLOT = 64
HUGE_PAGE = 2 << 20


def _zeros(count: int, dtype: Any) -> NDArray[Any]:
    """Aligned, so that a slot is one cache line and a large table can lie in huge pages."""
    size = count * np.dtype(dtype).itemsize
    alignment = HUGE_PAGE if size >= HUGE_PAGE else encode.SLOT
    raw = np.zeros(size + alignment, np.uint8)
    skip = -raw.ctypes.data % alignment
    return raw[skip : skip + size].view(dtype)


def _caches(slots: int, dtype: Any) -> encode.Caches:
    pieces = _zeros(slots * encode.SLOT, np.uint8)
    pieces[:VECTOR] = 0xFF
    pieces[0] = 0  # so that it is no piece's key either
    runs = max(1, slots // PIECES_PER_RUN_SLOT)
    return encode.Caches(
        pieces=pieces.view(dtype),
        run_hashes=np.zeros(runs, np.uint64),
        run_texts=_zeros(runs * SHORT + VECTOR, np.uint8),
        run_tokens=_zeros(runs * encode.RUN_TOKENS, dtype),
        key_masks=encode.KEY_MASKS.reshape(-1),
        keys=_zeros((encode.RING + 1) * VECTOR, np.uint8),
        slots=np.zeros(encode.RING + 1, np.uint64),
    )


def _workspace(size: int, merges: Merges) -> Workspace:
    size += SHORT
    return Workspace(
        np.zeros(size, np.uint32),
        np.empty(size + size // 8, np.uint32),
        np.empty(size, np.int32),
        np.empty(size, np.int32),
        np.zeros(size * merges.lacks_bytes, np.uint8),
    )


class Bpe:
    """For one thread at a time."""

    def __init__(
        self, machines: Sequence[Machine], merges: Merges, wholes: Lexicon, dtype: Any, slots: int = CACHE_SLOTS
    ) -> None:
        self._splitter = Splitter(machines)
        self._merges = merges
        self._wholes = wholes
        self._caches = _caches(slots, dtype)
        self._work = _workspace(SPAN_BYTES, merges)

    def encode(self, texts: Texts, begin: int = -1, end: int = -1) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """All ids, and where each text's ids end. `begin` and `end`, unless negative, stand around each text."""
        offsets = buffers(texts)[1]
        out = pooled(offsets[-1] - offsets[0] + 2 * len(texts) + encode.SPARE_TOKENS, self._caches.pieces.dtype)
        ends = np.empty(len(texts), np.int64)
        count = 0
        for first, text, bounds, cuts in self._splitter.split(texts, encode.AHEAD):
            work = self._work if bounds[-1] <= SPAN_BYTES else _workspace(int(bounds[-1]), self._merges)
            last_pieces = np.searchsorted(cuts, bounds[1:])
            count = encode.encode_pieces(
                text,
                cuts,
                last_pieces,
                begin,
                end,
                self._merges,
                self._wholes,
                self._caches,
                work,
                out,
                count,
                ends[first:],
            )
        return out[:count], ends
