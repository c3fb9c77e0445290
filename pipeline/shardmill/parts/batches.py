"""Encoded documents in memory. They are moved by their rows in a table, and their tokens are copied only once."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.texts import Texts, from_buffers, pooled, starts_of

DOCUMENT = np.dtype(
    [
        ("tokens_at", "<i8"),  # an address in memory, or in a stored part
        ("id_at", "<i8"),  # its id is followed by its other labels, if its source has any
        ("address", "<i8"),  # of its row, from its unit's first; or in its source
        ("owner", "<u4"),  # that unit's number in its task; or that source's
        ("tokens", "<u4"),  # in a job with conversations, a token's top bit says that it is not trained on
        ("id_bytes", "<u4"),
        ("text_bytes", "<u4"),
        ("copy", "<u4"),  # which of its copies this is
        ("tag", "<u4"),  # as a slice's
    ]
)
CHUNK_TOKENS = 1 << 18  # widened, hashed and written while it is in the CPU's cache


def address_of(array: NDArray[Any]) -> int:
    return array.__array_interface__["data"][0]


class Stretches(NamedTuple):
    """Of memory that someone keeps alive, and where they belong."""

    addresses: NDArray[Any]
    sizes: NDArray[Any]
    places: NDArray[Any]
    dtype: Any

    def chunks(
        self, count: int, dtype: Any, size: int = CHUNK_TOKENS, gap: int | None = None
    ) -> Iterator[NDArray[Any]]:
        """The first `count` elements, with `gap` where no stretch is. Each chunk is good until the next."""
        from shardmill.tokenizer.kernels.gather import gather

        addresses, sizes, places = (np.require(one, np.int64, ["C", "W"]) for one in self[:3])
        chunk, like = pooled(min(size, count), dtype), np.empty(0, self.dtype)
        for first in range(0, count, size):
            at, out = max(0, int(np.searchsorted(places, first, "right")) - 1), chunk[: count - first]
            if gap is not None:
                out.fill(gap)
            gather(addresses[at:], sizes[at:], places[at:], first, like, out)
            yield out


def _together(addresses: NDArray[Any], sizes: NDArray[Any], dtype: Any) -> tuple[NDArray[Any], NDArray[np.int64]]:
    starts = starts_of(sizes)
    chunks = Stretches(addresses, sizes, starts[:-1], dtype).chunks(int(starts[-1]), dtype, max(1, int(starts[-1])))
    return next(chunks, np.zeros(0, dtype)), starts


class Batch(NamedTuple):
    table: NDArray[Any]
    dtype: Any  # of its tokens
    buffers: list[Any]  # that the table points into

    @classmethod
    def of_all(cls, batches: Sequence["Batch"]) -> "Batch":
        table = np.concatenate([one.table for one in batches], dtype=DOCUMENT, casting="no")
        return cls(table, batches[0].dtype, [buffer for one in batches for buffer in one.buffers])

    def take(self, places: Any) -> "Batch":
        return self._replace(table=self.table[places] if isinstance(places, slice) else self.table.take(places))

    def reorder(self, order: NDArray[np.int64]) -> None:
        """In place, a word of each row at a time: the table of tiny documents is far larger than their tokens."""
        for words in self.table.view(np.int64).reshape(-1, DOCUMENT.itemsize // 8).T:
            words[:] = words[order]

    def compact(self) -> "Batch":
        """A copy that keeps nothing else alive. Its buffers are its tokens and its ids."""
        table = self.table.copy()
        tokens, starts = _together(table["tokens_at"], table["tokens"], self.dtype)
        ids, id_starts = _together(table["id_at"], table["id_bytes"], np.uint8)
        table["tokens_at"] = address_of(tokens) + starts[:-1] * tokens.itemsize
        table["id_at"] = address_of(ids) + id_starts[:-1]
        return Batch(table, self.dtype, [tokens, ids])

    def ids(self) -> Texts:
        return from_buffers(*_together(self.table["id_at"], self.table["id_bytes"], np.uint8), pa.large_binary())
