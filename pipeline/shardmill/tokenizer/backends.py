"""Encodes whole texts with a model: owns the caches and buffers that its kernel works in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.texts import Texts, buffers, from_buffers, from_bytes, padded, pooled, take, untouched
from shardmill.tokenizer.encoded import Encoded, Marks, marked, marks_for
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
    seed,
)
from shardmill.tokenizer.kernels.encode import encode_pieces
from shardmill.tokenizer.kernels.intrinsics import VECTOR
from shardmill.tokenizer.kernels.merge import SHORT, TOGETHER, Workspace, merge_further
from shardmill.tokenizer.kernels.trie import make_trie
from shardmill.tokenizer.kernels.window import WINDOW, Window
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


def _window(size: int, dtype: Any) -> Window:
    starts, stops, gaps, digests, records, ends = (untouched(TOGETHER, np.int64) for _ in range(6))
    long = (untouched(size, kind) for kind in (dtype, np.uint8, np.bool_, np.float64))
    staged = untouched((WINDOW + 1) * VECTOR, dtype)
    return Window(staged, starts, stops, gaps, digests.view(np.uint64), records, ends, *long)


class Seeds(NamedTuple):
    """Pieces that are one token each. The arrays are padded."""

    text: NDArray[np.uint8]
    bounds: NDArray[np.int64]
    ids: NDArray[Any]


class Backend:
    """For one thread at a time. The model is byte-level BPE, with its whole tokens, or else has a Vocabulary."""

    def __init__(
        self,
        machines: Sequence[Machine],
        merges: Merges,
        model: Lexicon | Vocabulary,
        dtype: Any,
        slots: int = CACHE_SLOTS,
    ) -> None:
        self._splitter, self._dtype = Splitter(machines), dtype
        if isinstance(model, Lexicon):
            self._model: tuple[Merges, NDArray[np.uint64], Vocabulary | None] = merges, make_trie(model), None
        else:
            self._model = merges, model.trie, model
        self._tokens_per_byte = 1 + getattr(model, "prefix_size", 0)  # at most
        self._caches = _caches(slots, dtype)
        self._usual_room = self._room(SPAN_BYTES)

    def _room(self, size: int) -> tuple[Window, Workspace]:
        """Only as much of them is touched as the longest piece needs."""
        return _window(size + 2 * SHORT, self._dtype), _workspace(size + 2 * SHORT)

    def _encode(self, splitter: Splitter, texts: Texts, marks: Marks | None, dtype: Any) -> Encoded:
        marks = marks_for(len(texts)) if marks is None else marks
        offsets = buffers(texts)[1]
        most = (offsets[-1] - offsets[0]) * self._tokens_per_byte + 3 * len(texts)
        out, ends, count = pooled(most + VECTOR, dtype or self._dtype), np.empty(len(texts), np.int64), 0
        for first, text, bounds, cuts in splitter.split(texts, AHEAD):
            room = self._usual_room if bounds[-1] <= SPAN_BYTES else self._room(int(bounds[-1]))
            last_pieces, model = np.searchsorted(cuts, bounds[1:]), self._model
            count = encode_pieces(
                text, cuts, last_pieces, marks[first:], *model, self._caches, *room, out, count, ends[first:]
            )
        return Encoded(out[:count], ends)

    def encode(self, texts: Texts, marks: Marks | None = None, dtype: Any = None) -> Encoded:
        return self._encode(self._splitter, texts, marks, dtype)

    def find_seeds(self, tokens: Sequence[bytes], dtype: Any) -> Seeds:
        """Those of a vocabulary's tokens that are themselves as a piece. The lowest ids, being common, come last."""
        texts = from_bytes([token for token in tokens[::-1] if token.decode(errors="ignore").encode() == token])
        ids, ends = self._encode(Splitter([]), texts, None, dtype)
        single = np.flatnonzero(np.diff(ends, prepend=0) == 1)
        return Seeds(*padded(take(texts, single)), np.pad(ids[ends[single] - 1], (0, VECTOR)).astype(self._dtype))

    def seed(self, seeds: Seeds) -> None:
        seed(self._caches, *seeds)


class TwoStages(Backend):
    """For BPE whose late merges cross spaces, so that its pieces are whole clauses, which seldom come again.

    While an early merge is possible, no late one is taken. So each word is merged as far as the early ones go, which
    can be cached, and then each piece's tokens are merged further.
    """

    def __init__(self, machines: Sequence[Machine], plan: BytePlan, dtype: Any, slots: int = CACHE_SLOTS) -> None:
        assert plan.early
        super().__init__([plan.early.words], plan.early.merges, plan.wholes, dtype, slots)
        self._clauses, self._merges = Splitter(machines), plan.merges

    def encode(self, texts: Texts, marks: Marks | None = None, dtype: Any = None) -> Encoded:
        offsets = buffers(texts)[1]
        out, ends, count = pooled(offsets[-1] - offsets[0], dtype or self._dtype), np.zeros(len(texts), np.int64), 0
        for first, text, bounds, cuts in self._clauses.split(texts):
            _, work = self._usual_room if bounds[-1] <= SPAN_BYTES else self._room(int(bounds[-1]))
            ids, clause_ends = super().encode(from_buffers(text, cuts), dtype=dtype)
            start, count = count, merge_further(work, self._merges, ids, clause_ends, out, count)
            ends[first : first + len(bounds) - 1] = np.append(start, clause_ends)[np.searchsorted(cuts, bounds[1:])]
        return Encoded(out[:count], ends) if marks is None else marked(Encoded(out[:count], ends), marks)


def backend_of(plan: Plan, machines: Sequence[Machine], dtype: Any) -> Backend:
    if not isinstance(plan, BytePlan):
        return Backend(machines, plan.merges, plan.vocabulary, dtype)
    return TwoStages(machines, plan, dtype) if plan.early else Backend(machines, plan.merges, plan.wholes, dtype)
