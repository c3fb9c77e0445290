"""Encodes whole texts with a model: owns the caches and buffers that its kernel works in."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.texts import Texts, buffers, pooled, untouched
from shardmill.tokenizer.kernels.caches import (
    AHEAD,
    BATCH,
    KEY_MASKS,
    LONGEST_RECORD,
    RING,
    SAFE_BYTES,
    SLOT,
    WAYS,
    Caches,
)
from shardmill.tokenizer.kernels.encode import MISSED_BYTES, WINDOW, Window, encode_pieces
from shardmill.tokenizer.kernels.intrinsics import VECTOR
from shardmill.tokenizer.kernels.merge import SHORT, Workspace
from shardmill.tokenizer.kernels.words import encode_words
from shardmill.tokenizer.pattern.machine import Machine
from shardmill.tokenizer.plan import BytePlan, Plan
from shardmill.tokenizer.splitter import SPAN_BYTES, Splitter
from shardmill.tokenizer.tables import Lexicon, Merges, Vocabulary

CACHE_SLOTS = 1 << 20  # of 64 bytes
LOG_BYTES, INDEXED = 128 << 20, 1 << 22  # of the second level, which so holds about three million pieces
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
    ring = max(2 * SAFE_BYTES, LOG_BYTES * min(slots, CACHE_SLOTS) // CACHE_SLOTS)
    log = _zeros(ring + LONGEST_RECORD, np.uint8)
    return Caches(
        pieces=pieces.view(dtype),
        log=log,
        log_tokens=log.view(dtype),
        logged=np.array([ring]),
        directory=_zeros(max(WAYS, INDEXED * min(slots, CACHE_SLOTS) // CACHE_SLOTS), np.uint64),
        key_masks=KEY_MASKS.reshape(-1),
        mask_places=np.zeros(BATCH, np.uint32),
        keys=_zeros((RING + 1) * VECTOR, np.uint8),
        slots=np.zeros(RING + 1, np.uint64),
    )


def _workspace(size: int) -> Workspace:
    lists = (untouched(size, np.int32) for _ in range(5))
    return Workspace(
        untouched(size, np.uint8), untouched(size, np.uint32), untouched(size + size // 8, np.uint32), *lists
    )


class Backend(ABC):
    """For one thread at a time."""

    tokens_per_byte = 1  # at most

    def __init__(self, machines: Sequence[Machine], model: tuple[Any, ...], dtype: Any, slots: int) -> None:
        self._splitter, self._model, self._dtype = Splitter(machines), model, dtype
        self._caches = _caches(slots, dtype)
        self._usual_room = self._room(SPAN_BYTES + 2 * SHORT)

    @abstractmethod
    def _room(self, size: int) -> tuple[Any, ...]:
        """The kernel's buffers. Only as much of them is touched as the longest piece needs."""

    @abstractmethod
    def _kernel(self, *arguments: Any) -> int: ...

    def encode(
        self, texts: Texts, begin: int = -1, end: int = -1, dtype: Any = None
    ) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """All ids, and where each text's ids end. `begin` and `end`, unless negative, stand around each text."""
        offsets = buffers(texts)[1]
        most = (offsets[-1] - offsets[0]) * self.tokens_per_byte + 2 * len(texts)
        out, ends, count = pooled(most + VECTOR, dtype or self._dtype), np.empty(len(texts), np.int64), 0
        for first, text, bounds, cuts in self._splitter.split(texts, AHEAD):
            room = self._usual_room if bounds[-1] <= SPAN_BYTES else self._room(int(bounds[-1]) + 2 * SHORT)
            pieces = text, cuts, np.searchsorted(cuts, bounds[1:])
            count = self._kernel(*pieces, begin, end, *self._model, self._caches, *room, out, count, ends[first:])
        return out[:count], ends


class Bpe(Backend):
    """Byte-level BPE."""

    def __init__(
        self, machines: Sequence[Machine], merges: Merges, wholes: Lexicon, dtype: Any, slots: int = CACHE_SLOTS
    ) -> None:
        super().__init__(machines, (merges, wholes), dtype, slots)

    def _room(self, size: int) -> tuple[Any, ...]:
        pieces, gaps, digests, records, ends = (untouched(MISSED_BYTES, np.int64) for _ in range(5))
        staged, tokens = untouched((WINDOW + 1) * VECTOR, self._dtype), untouched(size, self._dtype)
        return Window(
            staged, pieces, gaps, digests.view(np.uint64), records, ends, tokens, untouched(size, np.uint8)
        ), _workspace(size)

    def _kernel(self, *arguments: Any) -> int:
        return encode_pieces(*arguments)


class Characters(Backend):
    """Every model that works on characters."""

    def __init__(
        self, machines: Sequence[Machine], merges: Merges, vocabulary: Vocabulary, dtype: Any, slots: int = CACHE_SLOTS
    ) -> None:
        super().__init__(machines, (vocabulary, merges), dtype, slots)
        self.tokens_per_byte = 1 + vocabulary.prefix_size

    def _room(self, size: int) -> tuple[Any, ...]:
        return _workspace(size), untouched(size, np.float64), untouched(size, self._dtype)

    def _kernel(self, *arguments: Any) -> int:
        return encode_words(*arguments)


def backend_of(plan: Plan, machines: Sequence[Machine], dtype: Any) -> Backend:
    if isinstance(plan, BytePlan):
        return Bpe(machines, plan.merges, plan.wholes, dtype)
    return Characters(machines, plan.merges, plan.vocabulary, dtype)
