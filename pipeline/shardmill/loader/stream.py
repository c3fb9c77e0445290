"""A sequence of tokens."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint


class Phase(NamedTuple):
    name: str | None
    start: int
    stop: int
    identity: str  # changes with any of its tokens


class _Sliceable(ABC):
    dtype: np.dtype[Any]
    _length: int

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, where: int | slice) -> Any:
        if not isinstance(where, slice):
            at = range(self._length)[operator.index(where)]
            return self.read(at, at + 1)[0]
        start, stop, step = where.indices(self._length)
        if step < 0:
            return self[stop + 1 : start + 1][::step]
        if start >= stop:
            return np.empty(0, self.dtype)
        return self.read(start, stop) if step == 1 else self.read(start, stop)[::step]

    @abstractmethod
    def read(self, start: int, stop: int) -> NDArray[Any]:
        """As slicing, for 0 <= start < stop <= len(self)."""


class _LossMask(_Sliceable):
    def __init__(self, stream: "TokenStream") -> None:
        self._stream, self._length, self.dtype = stream, len(stream), np.dtype(bool)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self._stream.read_mask(start, stop)


class TokenStream(_Sliceable):
    """`len(stream)`, `stream[i]` and `stream[a:b]`. A slice may be a read-only view of a file."""

    identity: str  # changes with any token, except by a takedown
    vocab_size: int
    has_masks = False
    is_packed = False
    row_length: int | None = None  # if all of it is packed alike
    lacking_stop: int | None = None  # if plain documents have no end token: the id that is their last label instead

    @property
    def content(self) -> str:
        """As `identity`, and takedowns change it too."""
        return self.identity

    def row_edges(self) -> NDArray[np.int64] | None:
        """For one source of a packed output: the bounds of what it has in each row."""
        return None

    @property
    def loss_mask(self) -> _LossMask:
        """It is sliced like the stream, and says whether each token is trained on."""
        return _LossMask(self)

    def read_mask(self, start: int, stop: int) -> NDArray[np.bool_]:
        return np.ones(stop - start, bool)

    def padding(self, start: int, stop: int) -> NDArray[np.bool_]:
        return np.zeros(stop - start, bool)

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> list[NDArray[Any]]:
        """As `read`, for ranges that may lie anywhere. Nothing but them is fetched."""
        return [self.read(start, stop) for start, stop in ranges]

    @property
    def phases(self) -> list[Phase]:
        """They cover the stream. One without phases has a single one, which has no name."""
        return [Phase(None, 0, self._length, self.identity)]

    def document_starts(self, start: int, tokens: NDArray[Any]) -> NDArray[np.int64]:
        """The places in `tokens`, which were read at `start`, at which a document, or a row's padding, begins."""
        return np.zeros(0, np.int64)

    def source_at(self, position: int) -> str:
        return ""

    @property
    def pad_id(self) -> int:
        return 0


class _Synthetic(TokenStream):
    def __init__(self, length: int, vocab_size: int) -> None:
        self._length, self.vocab_size, self.dtype = length, vocab_size, np.dtype(np.uint32)
        self.identity = fingerprint("synthetic", length, vocab_size)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return (np.arange(start, stop) % self.vocab_size).astype(self.dtype)


def synthetic_stream(length: int, vocab_size: int | None = None) -> TokenStream:
    """The ids 0, 1, 2 and on, starting again at `vocab_size`. It is one document, and needs no files."""
    vocab_size = min(max(length, 1), 1 << 31) if vocab_size is None else vocab_size
    if length < 0 or not 0 < vocab_size <= 1 << 32:
        raise ShardmillError(
            f"A stream of {length} tokens from {vocab_size} ids cannot be made. Give positive numbers."
        )
    return _Synthetic(length, vocab_size)
