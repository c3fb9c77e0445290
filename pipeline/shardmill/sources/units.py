"""Units of work, and what reading one gives."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint
from shardmill.output.index import ROW_BITS as ROW_BITS
from shardmill.sources.pages import Extractor
from shardmill.sources.view import OTHER_SIDE, Documents, Reading, View
from shardmill.storage import Entry
from shardmill.texts import MAX_DOCUMENT_BYTES, Texts

UNIT_BYTES = 32 << 20
BATCH_BYTES = 4 << 20
MAX_ROW_BYTES = 3 * MAX_DOCUMENT_BYTES  # as stored: JSON may spell a character with three times its bytes
OTHER_COLUMNS_SHARE = 8  # beside the largest document, a row may hold an eighth as much again
ALL_FILES = -1  # stands for a file's number where each file is a row
GROUPED_FILES = -2  # and where small files share a unit. A row's number there is its file's, and then its own
JOINED = "joined"  # the format of a bucket of joined documents. Their rows' numbers are addresses already
FIRST_BUCKET = 1 << 30  # stands for a file's number in the first of those
WARC = "warc"
GROUP = " group"  # ends the format of such a unit


class Place(NamedTuple):
    """Tells a source's units apart, and sorts them."""

    file_number: int
    start: int
    window_start: int
    files: int
    stop: int
    window_rows: int


class RowRange(NamedTuple):
    file_number: int
    first: int
    stop: int | None  # None for the file's end


@dataclass(frozen=True, slots=True)
class Unit:
    view: View
    format: str
    files: tuple[Entry, ...]  # several where each is one document, or in a group
    file_number: int  # of the first, within its source
    size: int  # an estimate of the text's bytes
    start: int = 0  # in row groups, record batches or bytes
    stop: int | None = None
    first_row: int | None = 0  # None until the lines before it have been counted
    stop_row: int | None = None  # None at the file's end, or until its own lines have been counted
    rows: int | None = None  # where the file says
    max_documents: int | None = None
    window_start: int = 0  # with `window_rows`, a window on a unit that cannot be divided
    window_rows: int | None = None

    @property
    def file(self) -> Entry:
        return self.files[0]

    @property
    def reading(self) -> Reading:
        return self.view.reading

    @property
    def extractor(self) -> Extractor | None:
        return self.view.extractor if self.view.extractor.is_asked_for or self.format.startswith(WARC) else None

    @property
    def is_group(self) -> bool:
        return self.format.endswith(GROUP)

    def member(self, number: int) -> "Unit":
        """One of a group's files."""
        file = self.files[number]
        return Unit(self.view, self.format.removesuffix(GROUP), (file,), self.file_number + number, file.size)

    @property
    def place(self) -> Place:
        return Place(
            self.file_number, self.start, self.window_start, len(self.files), self.stop or 0, self.window_rows or 0
        )

    @property
    def row_range(self) -> RowRange:
        """The rows that the unit's own row numbers count through."""
        if self.format == "files":
            return RowRange(ALL_FILES, self.file_number, self.file_number + len(self.files))
        if self.is_group:
            return RowRange(GROUPED_FILES, self.file_number << ROW_BITS, self.file_number + len(self.files) << ROW_BITS)
        assert self.first_row is not None
        return RowRange(self.file_number, self.first_row, self.stop_row)

    @property
    def row_shift(self) -> int:
        """A row's number in the unit, shifted by this, is how far its address lies past the unit's first."""
        return ROW_BITS if self.format == "files" else 0

    @property
    def addresses(self) -> tuple[int, int]:
        """The range of its rows. An address is a file's number in its source, and then a row's in that file."""
        if self.format == JOINED:
            return 0, FIRST_BUCKET << ROW_BITS
        assert self.first_row is not None
        first, last = self.file_number << ROW_BITS, self.file_number + len(self.files) << ROW_BITS
        return first + self.first_row, last if self.stop_row is None else first + self.stop_row

    def _extent(self) -> list[tuple[float, float]]:
        if self.scope < 0:
            span: tuple[float, float] = (self.file_number, self.file_number + len(self.files))
        else:
            span = (self.start, self.stop or math.inf)
        window = (self.window_start, self.window_start + (self.window_rows or math.inf))
        return [span, window, (0, self.max_documents or math.inf)]

    @property
    def scope(self) -> int:
        """Only units with the same one can share rows."""
        return GROUPED_FILES if self.is_group else ALL_FILES if self.format == "files" else self.file_number

    def covers(self, other: "Unit") -> bool:
        """Whether it has all of the other's rows."""
        pairs = zip(self._extent(), other._extent(), strict=True)
        return self.scope == other.scope and all(own[0] <= its[0] and its[1] <= own[1] for own, its in pairs)

    @property
    def shape_key(self) -> str:
        """All that decides its documents, except what its files hold."""
        bounds = (self.start, self.stop, self.max_documents, self.window_start, self.window_rows)
        extraction = [self.extractor.key] if self.extractor else []
        return fingerprint(self.view.key, self.format, [file.size for file in self.files], bounds, *extraction)

    @property
    def files_key(self) -> str:
        """Stands for what its files hold. It starts with a hash of the first one's bare name."""
        files = [(file.location.url, file.size, file.version) for file in self.files]
        return fingerprint(self.file.location.name)[:8] + fingerprint(files)[8:]

    @property
    def key(self) -> str:
        return fingerprint(self.shape_key, self.files_key)

    def __str__(self) -> str:
        if self.format == JOINED:
            return f"the joined documents of bucket {self.start}"
        if len(self.files) > 1:
            return f"the files from {self.file.location} to {self.files[-1].location}"
        measure = {"parquet": "row groups", "arrow": "record batches"}.get(self.format, "bytes")
        return self.file.location.url + ("" if self.stop is None else f" ({measure} {self.start} to {self.stop})")


class Rows(NamedTuple):
    """A batch as a format gives it. Numbers count from zero at the unit's start."""

    texts: Texts  # binary, with nulls
    numbers: NDArray[np.int64]
    next_number: int
    size: int  # how much of the unit's `size` this accounts for
    ids: Texts | None = None
    lines: NDArray[np.int64] | None = None
    broken: Mapping[int, str] = MappingProxyType({})  # place in the batch -> what is wrong; its text is null
    repaired: Mapping[int, Counter[str]] = MappingProxyType({})
    columns: Mapping[str, Any] = MappingProxyType({})
    joined: int = 0  # further rows, which have become part of these
    skipped: Mapping[int, str] = MappingProxyType({})  # as `broken`, for a row that is no document and no fault
    not_html: Collection[int] = ()  # the places that have no page to extract

    def documents(self) -> Documents:
        """The texts must be valid."""
        return Documents(self.texts.view(pa.large_string()), self.numbers, self.ids, self.columns)


@dataclass(slots=True)
class Tally:
    """What became of the rows read. `rows` is always `documents` plus all that is `skipped` or `removed`."""

    rows: int = 0
    documents: int = 0
    bytes: int = 0
    size: int = 0
    next_number: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # rows that are no document
    removed: Counter[str] = field(default_factory=Counter)  # documents that a step left out
    mended: Counter[str] = field(default_factory=Counter)
    digest: int = 0  # of the documents, however they came in batches
    found: list[int] = field(default_factory=list)  # the evaluation items in removed documents
    held_out: int = 0  # among `documents`, if both sides were read
    unwanted: Counter[str] = field(default_factory=Counter)  # among `documents` too: those that tags give no copy

    @property
    def documents_read(self) -> int:
        """Those that count towards `max_documents`."""
        return self.documents + self.removed.total()

    def of_training(self) -> "Tally":
        gone = self.unwanted + Counter({OTHER_SIDE: self.held_out})
        documents = self.documents - gone.total()
        return replace(self, documents=documents, removed=self.removed + gone, held_out=0, unwanted=Counter())

    def restore(self, stored: Mapping[str, Any]) -> None:
        for name, value in Tally.from_json(stored).to_json().items():
            setattr(self, name, value)

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        fields: dict[str, Any] = {name: Counter(one) if isinstance(one, dict) else one for name, one in stored.items()}
        return cls(**fields)

    @classmethod
    def sum(cls, tallies: Iterable["Tally"]) -> Self:
        total, found = cls(), set[int]()
        for tally in tallies:
            total.rows += tally.rows
            total.documents += tally.documents
            total.bytes += tally.bytes
            for counts, more in (
                (total.skipped, tally.skipped),
                (total.removed, tally.removed),
                (total.mended, tally.mended),
            ):
                for reason, count in more.items():
                    counts[reason] += count
            found.update(tally.found)
        total.found = sorted(found)
        return total


class RowSize:
    """Of a row that is still being read, so that one that is too large is refused before it is parsed."""

    def __init__(self) -> None:
        self.stored = self._unescaped = 0

    def add(self, chunk: bytes) -> None:
        # JSON spells a character of one, two or three bytes with six, and one of four with twelve.
        saved = {b"\\": 1, b"\\u": 2, b"\\u0": 1, b"\\u00": 1, b"\\ud": 1, b"\\uD": 1} if b"\\" in chunk else {}
        self.stored += len(chunk)
        self._unescaped += len(chunk) - sum(chunk.count(escape) * size for escape, size in saved.items())

    @property
    def is_too_large(self) -> bool:
        most = MAX_DOCUMENT_BYTES + MAX_DOCUMENT_BYTES // OTHER_COLUMNS_SHARE
        return self.stored > MAX_ROW_BYTES or self._unescaped > most


def too_large(place: str) -> ShardmillError:
    return ShardmillError(
        f"{place}: this row is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB for a document. "
        "Cut it into several, or check the source's `format`."
    )
