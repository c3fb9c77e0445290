"""Finds a source's repeated lines or passages, in bounded memory. The result does not depend on how work is divided.

1. Each unit sends the hashes of its passages to buckets.
2. Each bucket sends those that are to go to the group of units that they lie in.
3. Each group joins them into stretches, as a file for the output's `cuts/`.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.curation.passages import Lines, Substrings
from shardmill.curation.removals import Origin
from shardmill.engines import Load
from shardmill.engines.exchange import HELD_BYTES, Addressed, Exchange, Footer, SendTask, in_turn
from shardmill.engines.runner import Runner, take_until
from shardmill.hashing import fingerprint
from shardmill.output.curated import CUTS, table_of
from shardmill.output.files import File
from shardmill.output.index import parquet_chunks
from shardmill.output.manifest import CutsFile
from shardmill.sources import units as unit_sizes
from shardmill.sources.catalog import Catalog
from shardmill.sources.documents import read_documents
from shardmill.sources.units import Tally, Unit
from shardmill.storage import Location
from shardmill.storage.parcels import column_of
from shardmill.texts import as_numpy, from_bytes, spans, starts_of, take

FORMAT_VERSION = 1
UNITS_PER_GROUP = 4  # of the usual size
ROW_BYTES = 28


def _table(**columns: NDArray[Any]) -> Any:
    arrays = [
        pa.Array.from_buffers(pa.from_numpy_dtype(one.dtype), len(one), [None, pa.py_buffer(one)])
        for one in columns.values()
    ]
    return pa.Table.from_arrays(arrays, list(columns))


class Group(NamedTuple):
    number: int
    origin: Origin  # of its first unit, with the paths of all
    stop: int


@dataclass(frozen=True)
class _Finder:
    step: str
    rule: Lines | Substrings
    hashes: Exchange
    repeats: Exchange
    firsts: NDArray[np.int64]  # each group's address

    def _hashed(self, unit: Unit, footer: Footer) -> Iterator[Addressed]:
        def batches() -> Iterator[Addressed]:
            for batch in read_documents(unit, tally, is_scan=True):
                keys, checks, documents, starts, stops = self.rule.find(batch.texts)
                addresses = (unit.addresses[0] + (batch.rows << unit.row_shift))[documents]
                table = _table(key=keys, check=checks.astype(np.uint32), address=addresses, start=starts, stop=stops)
                yield table, (checks >> 32) * self.hashes.receivers >> 32

        tally, left = Tally(), batches()
        while some := take_until(left, lambda one: one[0].nbytes, HELD_BYTES // 2):
            yield pa.concat_tables([one for one, _ in some]).combine_chunks(), np.concatenate([to for _, to in some])
        footer["tally"] = tally.to_json()

    def send(self, task: SendTask[Unit]) -> Tally:
        return Tally.from_json(self.hashes.send(task.number, lambda footer: self._hashed(task.what, footer))["tally"])

    def _repeated(self, bucket: int) -> Iterator[Addressed]:
        parcels = self.hashes.parcels(bucket)
        rows = min(HELD_BYTES, sum(one.stop - one.start for one in parcels)) // ROW_BYTES
        judged = self.rule.repeated(lambda: itertools.chain.from_iterable(in_turn(parcels)), rows * 4 // 3)
        tables = (
            take(
                table.select(["address", "start", "stop"]),
                np.flatnonzero(goes & (as_numpy(table["address"]) >= self.firsts[0])),
            )
            for table, goes in judged
        )
        while some := take_until(tables, lambda one: one.nbytes, HELD_BYTES // 2):
            table = pa.concat_tables(some).combine_chunks()
            yield table, np.searchsorted(self.firsts, as_numpy(table["address"]), "right") - 1

    def judge(self, bucket: int) -> None:
        self.repeats.send(bucket, lambda _: self._repeated(bucket))

    def write(self, group: Group) -> CutsFile | None:
        if not (tables := self.repeats.receive(group.number)):
            return None
        addresses, starts = column_of(tables, "address", np.int64), column_of(tables, "start", np.uint32)
        order = np.lexsort((starts, addresses))
        addresses, starts, stops = addresses[order], starts[order], column_of(tables, "stop", np.uint32)[order]
        opens = np.append(True, (addresses[1:] != addresses[:-1]) | (starts[1:] > stops[:-1]))
        found = _table(row=addresses[opens] - group.origin.first, start=starts[opens], stop=stops[np.roll(opens, -1)])
        step = take(from_bytes([self.step.encode()]), np.zeros(len(found), np.int64))
        table = table_of(CUTS, group.origin.placed(found) | {"step": step}, len(found))
        name = f"{fingerprint(self.repeats.key, group)}.parquet"
        file = File.write(self.repeats.folder, name, parquet_chunks(CUTS, [table], write_page_checksum=True))
        return CutsFile(file, group.origin.first, group.stop)


def _groups(catalog: Catalog, units: Sequence[Unit]) -> Iterator[Group]:
    edges = spans(starts_of([unit.size for unit in units]), UNITS_PER_GROUP * unit_sizes.UNIT_BYTES)
    for number, (low, high) in enumerate(edges):
        first, last = units[low], units[high - 1]
        files = catalog.input.recorded.files[first.file_number : last.file_number + len(last.files)]
        origin = Origin(catalog.source.name, tuple(file.path for file in files), first.addresses[0], 0)
        yield Group(number, origin, last.addresses[1])


def find_repeats(
    runner: Runner, folder: Location, catalog: Catalog, step: str, rule: Lines | Substrings, first_file: int
) -> tuple[list[CutsFile], list[tuple[Unit, Tally]]]:
    """The files before `first_file` count, and lose nothing. Returns files in `folder`, and the units read."""
    units = catalog.numbering.number(catalog.units())
    if not (groups := list(_groups(catalog, [unit for unit in units if unit.file_number >= first_file]))):
        return [], []
    buckets = max(1, math.ceil(sum(unit.size for unit in units) / unit_sizes.UNIT_BYTES))
    key = fingerprint(FORMAT_VERSION, repr(rule), buckets, [(unit.key, unit.addresses) for unit in units])
    firsts = [group.origin.first for group in groups]
    hashes = Exchange.of(folder, key, len(units), buckets)
    repeats = Exchange.of(folder, fingerprint(key, firsts), buckets, len(groups))
    finder, load = _Finder(step, rule, hashes, repeats, np.array(firsts)), Load(remote=catalog.remote or folder.remote)
    with runner.meter(step):
        tallies = runner.results(finder.send, list(itertools.starmap(SendTask, enumerate(units))), load)
        hashes.relay(runner, load)
        runner.results(finder.judge, range(buckets), load)
        repeats.relay(runner, load)
        files = runner.results(finder.write, groups, load)
    return [file for file in files if file], list(zip(units, tallies, strict=True))
