"""Where parts wait for their shards: in memory while there is room and one process does all, and else in files.

A stored part is a checked file: the table of its documents, and then their tokens and ids in the same order.
"""

import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import DamagedFile
from shardmill.parts.batches import DOCUMENT, Batch, Stretches, address_of
from shardmill.storage import Location, delete_all
from shardmill.storage.checked import create_checked, read_array, read_footer, read_many
from shardmill.texts import pooled, starts_of

NEAR_DOCUMENTS = 16  # those between two that are wanted, which are read rather than passed over


class Part(NamedTuple):
    """Some encoded documents of a task's units."""

    name: str
    receipt: str  # its task's, which has these columns of its documents:
    columns: dict[str, list[Any]]  # "tokens" and "tag", each with its place and type
    documents: int
    digest: int


class Store:
    def __init__(self, folder: Location, receipts: Location, dtype: Any, room: int = 0) -> None:
        """`room` is in bytes of memory."""
        self.folder, self.receipts, self.dtype, self._room = folder, receipts, np.dtype(dtype), room
        self._held: dict[str, tuple[Batch, int]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.folder, self.receipts, self.dtype)

    def _location(self, name: str) -> Location:
        return self.folder / f"{name}.part"

    def has(self, name: str, check_all: bool) -> bool:
        if name not in self._held and check_all:
            with suppress(DamagedFile):
                return read_footer(self._location(name), check_all=True) is not None
            return False
        return name in self._held or self._location(name).stat() is not None

    def put(self, name: str, batch: Batch) -> None:
        size = batch.table.nbytes + sum(buffer.nbytes for buffer in batch.buffers)
        with self._lock:
            self._room += self._held.pop(name, (None, 0))[1]
            if size <= self._room:
                self._held[name], self._room = (batch, size), self._room - size
                return
        self._write(name, batch)

    def _write(self, name: str, batch: Batch) -> None:
        table, width = batch.table.copy(), self.dtype.itemsize
        starts, id_starts = starts_of(table["tokens"]), starts_of(table["id_bytes"])
        table["tokens_at"] = table.nbytes + starts[:-1] * width
        table["id_at"] = table.nbytes + starts[-1] * width + id_starts[:-1]
        tokens = Stretches(batch.table["tokens_at"], table["tokens"], starts[:-1], self.dtype)
        ids = Stretches(batch.table["id_at"], table["id_bytes"], id_starts[:-1], np.uint8)
        with create_checked(self._location(name)) as writer:
            writer.write(table)
            for chunks in (tokens.chunks(int(starts[-1]), self.dtype), ids.chunks(int(id_starts[-1]), np.uint8)):
                for chunk in chunks:
                    writer.write(chunk)

    def keep_all(self) -> None:
        """For the next run."""
        while self._held:
            name, (batch, _) = self._held.popitem()
            self._write(name, batch)

    def discard(self, names: Iterable[str]) -> None:
        with self._lock:
            sizes = {name: self._held.pop(name, (None, 0))[1] for name in names}
            self._room += sum(sizes.values())
        delete_all(self._location(name) for name, size in sizes.items() if not size)

    def column(self, part: Part, name: str) -> NDArray[Any]:
        if held := self._held.get(part.name):
            return held[0].table[name]
        place, kind = part.columns[name]
        return read_array(self.receipts / part.receipt, place, part.documents, kind)

    def lengths(self, part: Part) -> NDArray[Any]:
        return self.column(part, "tokens")

    def documents(self, name: str, numbers: NDArray[np.int64]) -> Batch:
        if held := self._held.get(name):
            return held[0].take(numbers)
        wanted, location = np.sort(numbers), self._location(name)
        apart = np.diff(wanted) > NEAR_DOCUMENTS
        firsts, stops = wanted[np.append(True, apart)], wanted[np.append(apart, True)] + 1
        table = np.empty((starts := starts_of(stops - firsts))[-1], DOCUMENT)
        runs = np.split(table, starts[1:-1])
        read_many(location, list(zip((firsts * DOCUMENT.itemsize).tolist(), runs, strict=True)))
        reads = []
        for run in runs:
            for at, size, width in (("tokens_at", "tokens", self.dtype.itemsize), ("id_at", "id_bytes", 1)):
                reads.append((int(run[at][0]), pooled(int(run[size].sum()) * width, np.uint8)))
                run[at] += address_of(reads[-1][1]) - reads[-1][0]
        read_many(location, reads)
        own = np.searchsorted(firsts, numbers, "right") - 1
        return Batch(table.take(starts[own] + numbers - firsts[own]), self.dtype, [data for _, data in reads])
