"""Units of work, and what reading one gives."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import ShardmillError
from shardmill.storage import Entry
from shardmill.texts import MAX_DOCUMENT_BYTES, Texts

UNIT_BYTES = 32 << 20
BATCH_BYTES = 4 << 20
MAX_ROW_BYTES = 3 * MAX_DOCUMENT_BYTES  # as stored: JSON may spell a character with three times its bytes


@dataclass(frozen=True, slots=True)
class Reading:
    """The settings of a source that decide which documents a file gives."""

    column: str = "text"
    id_column: str | None = None
    delimiter: str | None = None
    quoted: bool = True
    encoding: str = "utf-8"
    on_invalid_text: str = "fail"
    on_bad_rows: str = "fail"


@dataclass(frozen=True, slots=True)
class Unit:
    reading: Reading
    format: str
    files: tuple[Entry, ...]  # several only where each is one document
    file_number: int  # of the first, within its source
    size: int  # an estimate of the text's bytes
    start: int = 0  # in row groups, record batches or bytes
    stop: int | None = None
    first_row: int | None = 0  # None where only reading the earlier units can tell
    rows: int | None = None  # where the file says
    max_documents: int | None = None

    @property
    def file(self) -> Entry:
        return self.files[0]

    def identity(self) -> list[Any]:
        files = [(entry.location.url, entry.size, entry.version) for entry in self.files]
        return [astuple(self.reading), self.format, files, self.start, self.stop, self.max_documents]

    def __str__(self) -> str:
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
    mended: Mapping[int, Counter[str]] = MappingProxyType({})


@dataclass(slots=True)
class Tally:
    """What became of the rows read. `rows` is always `documents` plus all that is `skipped`."""

    rows: int = 0
    documents: int = 0
    bytes: int = 0
    size: int = 0
    next_number: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    mended: Counter[str] = field(default_factory=Counter)

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, "skipped": Counter(stored["skipped"]), "mended": Counter(stored["mended"])})

    @classmethod
    def sum(cls, tallies: Iterable["Tally"]) -> Self:
        total = cls()
        for tally in tallies:
            for name, value in tally.to_json().items():
                setattr(total, name, getattr(total, name) + value)
        return total


def too_large(place: str) -> ShardmillError:
    return ShardmillError(
        f"{place}: this row is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB for a document. "
        "Cut it into several, or check the source's `format`."
    )
