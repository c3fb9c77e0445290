"""A part: one unit's tokens in the work folder, as a checked file.

Its content is the tokens, then a table with a row of zeros and a row for each document, then the documents' ids.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.sources.units import Tally
from shardmill.storage import Location
from shardmill.storage.checked import STEP, CheckedWriter, read_footer, read_many
from shardmill.texts import Texts, buffers, from_buffers, nulls, sizes

FORMAT_VERSION = 1
TOKEN_END, BYTE_END, ID_END, ROW = range(4)  # the table's columns
COLUMNS = 4
TABLE_STEP = 1 << 18


@dataclass(frozen=True, slots=True)
class Part:
    """The first `documents` of a stored part, which hold `tokens`."""

    location: Location
    dtype: str
    documents: int
    tokens: int
    table_at: int
    ids_at: int
    tally: Tally  # of all that was read, which may be more
    whole: bool  # whether that was the whole unit
    reused: bool = False

    def tables(self, stretches: Iterable[Sequence[int]]) -> list[NDArray[np.int64]]:
        """For each pair of a first document and a count: the row before that document, and the documents' rows."""
        wanted = [
            (self.table_at + first * COLUMNS * 8, np.empty((count + 1, COLUMNS), "<i8")) for first, count in stretches
        ]
        read_many(self.location, wanted)
        return [table for _, table in wanted]

    def table(self, first: int, count: int) -> NDArray[np.int64]:
        return self.tables([(first, count)])[0]

    def token_bounds(self) -> Iterator[tuple[int, NDArray[np.int64]]]:
        """In steps: a document's number, and where it and some later ones start and the last of them ends."""
        for first in range(0, self.documents, TABLE_STEP):
            yield first, self.table(first, min(TABLE_STEP, self.documents - first))[:, TOKEN_END]

    def read_tokens(self, wanted: Iterable[tuple[int, NDArray[Any]]]) -> None:
        read_many(self.location, [(start * target.itemsize, target) for start, target in wanted])

    def ids(self, tables: Sequence[NDArray[np.int64]]) -> list[Texts]:
        ends = [table[:, ID_END] for table in tables]
        wanted = [(self.ids_at + int(one[0]), np.empty(one[-1] - one[0], np.uint8)) for one in ends]
        read_many(self.location, wanted)
        return [
            from_buffers(data, one - one[0], pa.large_binary()) for one, (_, data) in zip(ends, wanted, strict=True)
        ]

    def first_tokens(self, tokens: int | None) -> "Part":
        """The fewest first documents that hold this many tokens."""
        if tokens is not None and tokens < self.tokens:
            for first, bounds in self.token_bounds():
                if bounds[-1] >= tokens:
                    count = int(np.searchsorted(bounds, tokens))
                    return replace(self, documents=first + count, tokens=int(bounds[count]))
        return self


def _described(location: Location, footer: dict[str, Any], reused: bool) -> Part:
    fields: dict[str, Any] = footer | {"tally": Tally.from_json(footer["tally"])}
    return Part(location, **fields, reused=reused)


def open_part(location: Location) -> Part:
    """Checks every byte."""
    return _described(location, read_footer(location, check_all=True), reused=True)


class PartWriter:
    def __init__(self, writer: CheckedWriter, dtype: Any) -> None:
        self._writer = writer
        self._dtype = dtype
        # A unit can be a huge file, so these may not stay in memory.
        self._table, self._ids = (tempfile.SpooledTemporaryFile(8 * STEP) for _ in range(2))  # noqa: SIM115
        self._last = np.zeros(COLUMNS, np.int64)
        self._table.write(self._last.tobytes())
        self._documents = 0

    @property
    def tokens(self) -> int:
        return int(self._last[TOKEN_END])

    def add(
        self, tokens: NDArray[Any], ends: NDArray[np.int64], texts: Texts, rows: NDArray[np.int64], ids: Texts | None
    ) -> int:
        """Returns how many documents it left out for having no tokens."""
        table = np.empty((len(ends), COLUMNS), "<i8")
        kept = np.diff(ends, prepend=0) > 0
        table[:, TOKEN_END], table[:, BYTE_END], table[:, ID_END] = ends, np.cumsum(sizes(texts) * kept), 0
        if ids is not None:
            data, offsets = buffers(ids)
            wanted = kept & ~nulls(ids)
            self._ids.write(data[offsets[0] : offsets[-1]][np.repeat(wanted, sizes(ids))].tobytes())
            table[:, ID_END] = np.cumsum(sizes(ids) * wanted)
        table += self._last
        table[:, ROW] = rows
        self._last = table[-1]
        self._writer.write(tokens)
        self._table.write(table[kept].tobytes())
        self._documents += int(kept.sum())
        return len(ends) - int(kept.sum())

    def finish(self, location: Location, tally: Tally, whole: bool) -> Part:
        places = {}
        for name, spool in (("table_at", self._table), ("ids_at", self._ids)):
            places[name] = self._writer.size
            with spool:
                spool.seek(0)
                while chunk := spool.read(STEP):
                    self._writer.write(chunk)
        counts = {"documents": self._documents, "tokens": self.tokens, "tally": tally.to_json(), "whole": whole}
        self._writer.footer = {"dtype": self._dtype.str, **places, **counts}
        return _described(location, self._writer.footer, reused=False)
