"""A part: the tokens of some or all of a unit's documents, in row order, as a checked file in the work folder.

Its content is the tokens, whose top bit in a job with conversations says that one is not trained on; a table with a row
of zeros and a row for each document; the documents' ids; and for each kind of note, pairs of a row and a count.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.errors import ShardmillError
from shardmill.mixture.grid import EVERYTHING, Grid, document_keys
from shardmill.records import to_json
from shardmill.sources.units import Tally
from shardmill.storage import Location
from shardmill.storage.checked import STEP, CheckedWriter, read_array, read_footer, read_many
from shardmill.texts import Texts, buffers, from_buffers, nulls, sizes, spans, take

FORMAT_VERSION = 2
TOKEN_END, BYTE_END, ID_END, ROW = range(4)  # the table's columns
COLUMNS = 4
TABLE_STEP = 1 << 18
BATCH_TOKENS = 1 << 22


class Keying(NamedTuple):
    """What turns a unit's row numbers into keys."""

    seed: int
    first_row: int

    def keys(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        return document_keys(rows + self.first_row, self.seed)


class Choice(NamedTuple):
    """Some of a unit's documents."""

    grid: Grid = EVERYTHING
    keying: Keying | None = None  # None with EVERYTHING, which needs no keys

    def holds(self, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        if self.keying is None:
            return np.ones(len(rows), bool)
        return self.grid.at(rows, self.keying.keys(rows)) > 0


class EncodedDocuments(NamedTuple):
    tokens: Texts  # each document's, as bytes
    text_sizes: NDArray[np.int64]
    rows: NDArray[np.int64]
    ids: Texts | None

    def take(self, places: NDArray[np.int64]) -> "EncodedDocuments":
        ids = None if self.ids is None else take(self.ids, places)
        return EncodedDocuments(take(self.tokens, places), self.text_sizes[places], self.rows[places], ids)

    def where(self, kept: NDArray[np.bool_]) -> "EncodedDocuments":
        return self if kept.all() else self.take(np.flatnonzero(kept))


class Noted(NamedTuple):
    """Where one kind of note is stored, for how many documents, and the sum of their counts."""

    at: int
    documents: int
    total: int


@dataclass(frozen=True, slots=True)
class Part:
    location: Location
    dtype: str
    documents: int
    tokens: int
    table_at: int
    ids_at: int
    id_bytes: int
    last_row: int
    noted: Mapping[str, Noted]
    tally: Tally  # of the whole unit
    choice: Choice
    spelt_share: float = 0  # of its first documents: those that spell out a special token

    def tables(self, stretches: Iterable[Sequence[int]]) -> list[NDArray[np.int64]]:
        """For each pair of a first document and a count: the row before that document, and the documents' rows."""
        wanted = [
            (self.table_at + first * COLUMNS * 8, np.empty((count + 1, COLUMNS), "<i8")) for first, count in stretches
        ]
        read_many(self.location, wanted)
        return [table for _, table in wanted]

    def table(self, first: int, count: int) -> NDArray[np.int64]:
        return self.tables([(first, count)])[0]

    def table_in_steps(self) -> Iterator[tuple[int, NDArray[np.int64]]]:
        """Each stretch of the table, after the number of its first document."""
        for first in range(0, self.documents, TABLE_STEP):
            yield first, self.table(first, min(TABLE_STEP, self.documents - first))

    def read_tokens(self, wanted: Iterable[tuple[int, NDArray[Any]]]) -> None:
        read_many(self.location, [(start * target.itemsize, target) for start, target in wanted])

    def ids(self, tables: Sequence[NDArray[np.int64]]) -> list[Texts]:
        ends = [table[:, ID_END] for table in tables]
        wanted = [(self.ids_at + int(one[0]), np.empty(one[-1] - one[0], np.uint8)) for one in ends]
        read_many(self.location, wanted)
        return [
            from_buffers(data, one - one[0], pa.large_binary()) for one, (_, data) in zip(ends, wanted, strict=True)
        ]

    def notes(self, kind: str) -> NDArray[np.int64]:
        at, documents, _ = self.noted[kind]
        return read_array(self.location, at, 2 * documents, "<i8").reshape(-1, 2)

    def batches(self, choice: Choice) -> Iterator[EncodedDocuments]:
        """The chosen documents, in batches that are not empty."""
        width = np.dtype(self.dtype).itemsize
        for _, step in self.table_in_steps():
            chosen = choice.holds(step[1:, ROW])
            for first, last in spans(step[:, TOKEN_END], BATCH_TOKENS):
                if not len(places := first + np.flatnonzero(chosen[first:last])):
                    continue
                table = step[places[0] : places[-1] + 2]
                offsets = (table[:, TOKEN_END] - table[0, TOKEN_END]) * width
                data = read_array(self.location, int(table[0, TOKEN_END]) * width, int(offsets[-1]), np.uint8)
                tokens, ids = from_buffers(data, offsets, pa.large_binary()), self.ids([table])[0]
                batch = EncodedDocuments(tokens, np.diff(table[:, BYTE_END]), table[1:, ROW], ids)
                yield batch.where(chosen[places[0] : places[-1] + 1])


def _from_footer(location: Location, footer: dict[str, Any]) -> Part:
    grid, keying = footer["choice"]
    fields: dict[str, Any] = footer | {
        "noted": {kind: Noted(*place) for kind, place in footer["noted"].items()},
        "tally": Tally.from_json(footer["tally"]),
        "choice": Choice(Grid.of(**grid), Keying(*keying)) if keying else Choice(),
    }
    return Part(location, **fields)


def open_part(location: Location, check_all: bool = False) -> Part:
    return _from_footer(location, read_footer(location, check_all))


class _Spool:
    """A unit can be a huge file, so what comes after its tokens may not stay in memory."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(8 * STEP)  # noqa: SIM115

    def write(self, data: bytes) -> None:
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise ShardmillError(
                f"Cannot write a temporary file in {tempfile.tempdir or 'TMPDIR'}: {error.strerror}. Free some space "
                "there, or set TMPDIR to another folder, and run the same command again."
            ) from error

    def move_to(self, writer: CheckedWriter) -> None:
        with self._file:
            self._file.seek(0)
            while chunk := self._file.read(STEP):
                writer.write(chunk)


class PartWriter:
    def __init__(self, writer: CheckedWriter, dtype: np.dtype[Any]) -> None:
        self._writer = writer
        self._dtype = dtype
        self._table, self._ids = _Spool(), _Spool()
        self._last = np.zeros(COLUMNS, np.int64)
        self._table.write(self._last.tobytes())
        self._documents, self.spelt_share = 0, 0.0
        self._notes: dict[str, list[NDArray[np.int64]]] = defaultdict(list)

    @property
    def tokens(self) -> int:
        return int(self._last[TOKEN_END])

    def add(self, batch: EncodedDocuments) -> None:
        if not len(batch.rows):
            return
        data, offsets = buffers(batch.tokens)
        self._writer.write(data[offsets[0] : offsets[-1]])
        table = np.zeros((len(batch.rows), COLUMNS), "<i8")
        table[:, TOKEN_END] = (offsets[1:] - offsets[0]) // self._dtype.itemsize
        table[:, BYTE_END] = np.cumsum(batch.text_sizes)
        if batch.ids is not None:
            data, offsets = buffers(batch.ids)
            present = ~nulls(batch.ids)
            self._ids.write(data[offsets[0] : offsets[-1]][np.repeat(present, sizes(batch.ids))].tobytes())
            table[:, ID_END] = np.cumsum(sizes(batch.ids) * present)
        table += self._last
        table[:, ROW] = batch.rows
        self._last = table[-1]
        self._table.write(table.tobytes())
        self._documents += len(table)

    def note(self, kind: str, rows: NDArray[np.int64], counts: NDArray[Any]) -> None:
        """Notes are kept by row, so that their sums do not depend on which parts this one is gathered from."""
        if counts.any():
            self._notes[kind].append(np.stack([rows, counts], axis=1)[counts > 0].astype("<i8"))

    def finish(self, location: Location, tally: Tally, choice: Choice) -> Part:
        footer: dict[str, Any] = {"dtype": self._dtype.str, "documents": self._documents, "tokens": self.tokens}
        for name, spool in (("table_at", self._table), ("ids_at", self._ids)):
            footer[name] = self._writer.size
            spool.move_to(self._writer)
        footer["id_bytes"], footer["last_row"], noted = int(self._last[ID_END]), int(self._last[ROW]), {}
        for kind in sorted(self._notes):
            pairs = np.concatenate(self._notes[kind])
            noted[kind] = Noted(self._writer.size, len(pairs), int(pairs[:, 1].sum()))
            self._writer.write(pairs)
        footer |= {"spelt_share": self.spelt_share} if self.spelt_share else {}
        self._writer.footer = footer | {"noted": noted, "tally": tally.to_json(), "choice": to_json(choice)}
        return _from_footer(location, self._writer.footer)
