"""What the steps removed: kept for each unit while it is encoded, and in the end written to the output's `removed/`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.engines import Load
from shardmill.engines.runner import Runner, retry_if_corrupt, take_until
from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint
from shardmill.output.curated import REMOVED, columns_of, table_of
from shardmill.output.files import File
from shardmill.output.folder import removed_path
from shardmill.output.index import parquet_chunks
from shardmill.output.journal import Journal
from shardmill.sources.documents import read_documents
from shardmill.sources.ledger import OnRemoved
from shardmill.sources.units import ROW_BITS, Tally, Unit
from shardmill.storage import Location
from shardmill.storage.checked import CheckedWriter, create_checked, read_footer
from shardmill.storage.parcels import Parcel, put
from shardmill.storage.store import get_or_make
from shardmill.texts import as_numpy, from_bytes, integers, take

if TYPE_CHECKING:
    from shardmill.sources.catalog import Catalog
    from shardmill.sources.inputs import Input

ROWS_PER_FILE = 1 << 20
UNITS_PER_FILE = 256
ROWS_PER_GROUP = 1 << 16


class Origin(NamedTuple):
    """What turns a unit's row numbers into files and rows."""

    source: str
    paths: tuple[str, ...]
    first: int  # address
    shift: int

    @classmethod
    def of(cls, resolved: "Input", unit: Unit) -> "Origin":
        files = resolved.recorded.files[unit.file_number : unit.file_number + len(unit.files)]
        return cls(resolved.name, tuple(file.path for file in files), unit.addresses[0], unit.row_shift)

    def placed(self, table: Any) -> dict[str, Any]:
        """The table's columns, with source, file, row and address in place of its `row`."""
        columns = columns_of(table)
        addresses = self.first + (as_numpy(columns["row"]) << self.shift)
        source, paths = (
            from_bytes([one.encode(errors="replace") for one in names]) for names in ([self.source], self.paths)
        )
        return columns | {
            "source": take(source, np.zeros(len(table), np.int64)),
            "file": take(paths, (addresses >> ROW_BITS) - (self.first >> ROW_BITS)),
            "row": integers(addresses % (1 << ROW_BITS)),
            "address": integers(addresses),
        }


def _location(folder: Location, unit: Unit) -> Location:
    matches = unit.view.verdicts and unit.view.verdicts.matches_key
    return folder / f"{fingerprint(replace(unit, view=unit.view.both_sides()).key, matches)}.removed"


@contextmanager
def recording(folder: Location, unit: Unit) -> Iterator[OnRemoved]:
    """For a reading of all of the unit. If nothing is removed, no file is made."""
    with ExitStack() as stack:
        writers: list[CheckedWriter] = []

        def on_removed(table: Any) -> None:
            if not writers:
                writers.append(stack.enter_context(create_checked(_location(folder, unit))))
            writers[0].footer.setdefault("parcels", []).append(put(writers[0], table))

        yield on_removed


def _tables(folder: Location, unit: Unit) -> Iterator[Any]:
    def read_again(location: Location) -> dict[str, Any]:
        with recording(folder, unit) as on_removed:
            for _ in read_documents(unit, Tally(), on_removed):
                pass
        return read_footer(location) if location.stat() else {"parcels": []}

    location = _location(folder, unit)
    footer = get_or_make(location, partial(read_footer, check_all=True), read_again).value
    return (Parcel(location, *bounds).read() for bounds in footer["parcels"])


class UnitRemovals(NamedTuple):
    unit: Unit
    origin: Origin
    rows: int
    listed: tuple["UnitRemovals", ...] = ()  # units inside it, whose rows are in the output already


def removals_of(catalog: "Catalog", counts: Sequence[tuple[Unit, int]]) -> list[UnitRemovals]:
    """For those of a source's units that lost any documents, in their order."""
    counts = sorted((pair for pair in counts if pair[1]), key=lambda pair: pair[0].place)
    numbered = catalog.numbering.number([replace(unit, view=unit.view.both_sides()) for unit, _ in counts])
    units = map(catalog.input.with_verdicts, numbered)
    return [
        UnitRemovals(unit, Origin.of(catalog.input, unit), pair[1]) for unit, pair in zip(units, counts, strict=True)
    ]


def without_listed(units: Sequence[UnitRemovals], listed: Sequence[UnitRemovals]) -> Iterator[UnitRemovals]:
    """What an append adds. A unit that it has read may cover smaller ones that were read before."""
    known, by_scope = {(one.origin.source, one.unit.place) for one in listed}, defaultdict(list)
    for one in listed:
        by_scope[one.origin.source, one.unit.scope].append(one)
    for one in units:
        if (one.origin.source, one.unit.place) not in known:
            near = by_scope[one.origin.source, one.unit.scope]
            yield one._replace(listed=tuple(old for old in near if one.unit.covers(old.unit)))


class FileTask(NamedTuple):
    path: str
    units: list[UnitRemovals]

    def __str__(self) -> str:
        return self.path


@dataclass(frozen=True)
class _Writer:
    folder: Location
    out: Location

    def _placed(self, one: UnitRemovals) -> Iterator[dict[str, Any]]:
        count = 0
        for table in _tables(self.folder, one.unit):
            count += len(table)
            yield one.origin.placed(table)
        if count != one.rows:
            raise ShardmillError(
                f"Of {one.unit}, {one.rows:,} documents were removed, and now {count:,}. A python filter must give the "
                "same answer each time. Correct it, and run the job again."
            )

    def _row_groups(self, units: Sequence[UnitRemovals]) -> Iterator[Any]:
        held = []
        for one in units:
            listed = [as_numpy(columns["address"]) for inner in one.listed for columns in self._placed(inner)]
            for columns in self._placed(one):
                is_new = ~np.isin(as_numpy(columns["address"]), np.concatenate([[-1], *listed]))
                held.append(take(table_of(REMOVED, columns, len(is_new)), np.flatnonzero(is_new)))
                if sum(map(len, held)) >= ROWS_PER_GROUP:
                    yield pa.concat_tables(held).combine_chunks()
                    held = []
        if held:
            yield pa.concat_tables(held).combine_chunks()

    def __call__(self, task: FileTask) -> File:
        return File.write(self.out, task.path, parquet_chunks(REMOVED, self._row_groups(task.units)))


def write_removed(
    runner: Runner, folder: Location, journal: Journal, units: Sequence[UnitRemovals], first: int = 0
) -> list[File]:
    """The files are numbered from `first`. An output has at least one, so that a glob finds the columns."""
    left, tasks = iter(units), list[FileTask]()
    while some := take_until(left, lambda one: max(one.rows, ROWS_PER_FILE // UNITS_PER_FILE), ROWS_PER_FILE):
        tasks.append(FileTask(removed_path(first + len(tasks)), some))
    tasks = tasks or ([FileTask(removed_path(0), [])] if first == 0 else [])
    journal.announce([task.path for task in tasks])
    out = journal.target
    load = Load(remote=out.remote or folder.remote, light=len(tasks) == 1)
    return retry_if_corrupt(lambda: runner.results(_Writer(folder, out), tasks, load))
