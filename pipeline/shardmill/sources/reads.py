"""Units as rows of numbers, for storing; and the record of what a job read, by which it knows its input again."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shardmill.sources.units import GROUP, JOINED, WARC, Unit

if TYPE_CHECKING:
    from shardmill.sources.inputs import Input

# Both are part of the stored format: add only at their ends.
_OF_FILES = ("parquet", "jsonl", "json", "csv", "tsv", "arrow", "text")
FORMATS = (*_OF_FILES, "files", *(name + GROUP for name in _OF_FILES), JOINED, WARC, WARC + GROUP)
FIELDS = ("size", "start", "stop", "first_row", "stop_row", "rows", "max_documents", "window_start", "window_rows")
WIDTH = 5 + len(FIELDS)
TRAINING, HELD_OUT, BOTH_SIDES = range(3)


def unit_to_row(source: int, unit: Unit) -> list[int]:
    numbers = [-1 if (value := getattr(unit, name)) is None else value for name in FIELDS]
    side = HELD_OUT if unit.view.is_held_out else TRAINING if unit.view.holdout else BOTH_SIDES
    return [source, FORMATS.index(unit.format), unit.file_number, len(unit.files), side, *numbers]


def unit_from_row(row: Sequence[int], inputs: Sequence["Input"]) -> tuple[int, Unit]:
    source, kind, first, count, side, *numbers = row
    fields: dict[str, Any] = {name: None if value < 0 else value for name, value in zip(FIELDS, numbers, strict=True)}
    own = inputs[source]
    files = tuple(own.files[first : first + count])
    view = own.view.held_out() if side == HELD_OUT else own.view if side == TRAINING else own.view.both_sides()
    return source, own.with_verdicts(Unit(view, FORMATS[kind], files, first, **fields))


class Read(NamedTuple):
    source: int
    unit: Unit
    digest: int

    def to_row(self) -> list[int]:
        return [*unit_to_row(self.source, self.unit), self.digest]

    @classmethod
    def from_row(cls, row: Sequence[int], inputs: Sequence["Input"]) -> "Read":
        return cls(*unit_from_row(row[:-1], inputs), row[-1])


def reads_of(source: int, resolved: "Input", digests: Iterable[tuple[Unit, int]]) -> list[Read]:
    """All that was scanned for duplicates has a say, whichever of it a stage then reads."""
    return [Read(source, *pair) for pair in (digests if resolved.scans is None else resolved.scans)]
