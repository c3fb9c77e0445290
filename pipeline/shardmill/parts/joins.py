"""Brings each repository's files together in a bucket, whatever files they were read from."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.curation.barring import Barred
from shardmill.curation.joining import Joiner
from shardmill.curation.removals import recording
from shardmill.engines import Load
from shardmill.engines.exchange import HELD_BYTES, Addressed, Exchange, Footer, SendTask, in_turn
from shardmill.engines.runner import take_until
from shardmill.hashing import fingerprint
from shardmill.output.work import WorkFolder
from shardmill.sources import units as unit_sizes
from shardmill.sources.catalog import Catalog
from shardmill.sources.documents import read_documents
from shardmill.sources.layout import Numbers
from shardmill.sources.units import BATCH_BYTES, JOINED, Rows, Tally, Unit
from shardmill.sources.view import TAKEN_DOWN, Documents, View
from shardmill.storage import Location
from shardmill.texts import hashes_of, integers, sizes, spans, starts_of, take

MOST_JOINED_BYTES = 32 << 20  # a larger repository becomes several documents
ORDER = ("key", "number", "order", "address")


class Document(NamedTuple):
    address: int
    files: Numbers  # rows of the bucket
    size: int


def _documents(table: Any) -> list[Document]:
    """In the order of their addresses. A file without a key stands alone."""
    import pyarrow.compute as pc

    order = pc.sort_indices(table, [(name, "ascending") for name in ORDER]).to_numpy().astype(np.int64)
    keys, starts = take(table["key"].combine_chunks(), order), starts_of(table["size"].to_numpy()[order])
    opens = pc.not_equal(keys[1:], keys[:-1]).to_numpy(zero_copy_only=False) | (sizes(keys[1:]) == 0)
    addresses, found = table["address"].to_numpy()[order], []
    for first, stop in itertools.pairwise([0, *(np.flatnonzero(opens) + 1).tolist(), len(order)]):
        is_giant = starts[stop] - starts[first] > MOST_JOINED_BYTES
        for low, high in spans(starts[first : stop + 1], MOST_JOINED_BYTES) if is_giant else [(0, stop - first)]:
            size = int(starts[first + high] - starts[first + low])
            found.append(Document(int(addresses[first + low]), order[first + low : first + high], size))
    return sorted(found, key=lambda one: one.address)


@dataclass(frozen=True)
class Buckets:
    exchange: Exchange
    joiner: Joiner

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def key(self) -> str:
        return self.exchange.key

    def _rows(self, table: Any, documents: Sequence[Document], numbers: Numbers | None = None) -> Iterator[Rows]:
        """`numbers` are the bucket's rows that the table has, if not all."""
        left = iter(documents)
        while some := take_until(left, lambda one: one.size, BATCH_BYTES):
            files = np.concatenate([one.files for one in some])
            own = table.take(integers(files if numbers is None else np.searchsorted(numbers, files)))
            yield self.joiner.rows(own, np.arange(len(files)), np.array([len(one.files) for one in some]))

    def rows(self, bucket: int) -> Iterator[Rows]:
        """A bucket that is too large to hold is read again for each few documents."""
        if not (parcels := self.exchange.parcels(bucket)):
            return
        if sum(one.stop - one.start for one in parcels) <= 2 * HELD_BYTES:
            table = pa.concat_tables(self.exchange.receive(bucket)).combine_chunks()
            yield from self._rows(table, _documents(table))
            return
        copies = (_copied(one.select([*ORDER, "size"])) for tables in in_turn(parcels) for one in tables)
        left = iter(_documents(pa.concat_tables(copies)))
        while some := take_until(left, lambda one: one.size, 2 * HELD_BYTES):
            numbers, found, first = np.sort(np.concatenate([one.files for one in some])), [], 0
            for table in itertools.chain.from_iterable(in_turn(parcels)):
                low, high = np.searchsorted(numbers, [first, first + len(table)])
                found.append(take(table, numbers[low:high] - first))
                first += len(table)
            yield from self._rows(pa.concat_tables(found).combine_chunks(), some, numbers)


def _copied(table: Any) -> Any:
    """It keeps no parcel alive."""
    return take(table, np.arange(len(table)))


@dataclass(frozen=True)
class _Sender:
    buckets: Buckets
    removals: Location
    barred: Barred | None

    def _allowed(self, batch: Documents, tally: Tally) -> Documents:
        if self.barred is None:
            return batch
        tally.unwanted[TAKEN_DOWN] += int((is_barred := self.barred(batch)).sum())
        return batch.take(np.flatnonzero(~is_barred))

    def _addressed(self, unit: Unit, footer: Footer) -> Iterator[Addressed]:
        tally, joiner = Tally(), self.buckets.joiner
        with recording(self.removals, unit) as on_removed:
            batches = (self._allowed(batch, tally) for batch in read_documents(unit, tally, on_removed))
            tables = (joiner.table(batch, unit) for batch in batches if len(batch.rows))
            while some := take_until(tables, lambda one: one.nbytes, HELD_BYTES // 2):
                table = pa.concat_tables(some).combine_chunks()
                keys = table["key"].combine_chunks()
                hashes = np.where(sizes(keys) > 0, (hashes_of(keys) >> 1).astype(np.int64), table["address"].to_numpy())
                yield table, hashes % self.buckets.exchange.receivers
        footer["tally"] = tally.of_training().to_json()

    def __call__(self, task: SendTask[Unit]) -> Tally:
        footer = self.buckets.exchange.send(task.number, lambda footer: self._addressed(task.what, footer))
        return Tally.from_json(footer["tally"])


def join(
    catalog: Catalog, joiner: Joiner, barred: Barred | None, work: WorkFolder, first_number: int
) -> tuple[list[Unit], list[tuple[Unit, Tally]]]:
    """Returns a unit for each bucket, and the units that were read for them."""
    runner, view, folder = catalog.runner, catalog.input.view, work.receipts
    joiner = replace(joiner, held_out_by=view.holdout.by if view.holdout else None)
    columns = (*view.later_columns, *(view.holdout.columns if view.holdout else ()))
    units = [
        replace(one, view=replace(one.view.both_sides(), later_columns=columns))
        for one in catalog.numbering.number(catalog.units())
    ]
    if not units:
        return [], []
    size = sum(unit.size for unit in units)
    count = math.ceil(size / unit_sizes.UNIT_BYTES)
    matches = [unit.view.verdicts and unit.view.verdicts.matches_key for unit in units]
    key = fingerprint(
        "join", repr(joiner), [(unit.key, unit.addresses) for unit in units], matches, barred and barred.key
    )
    buckets = Buckets(Exchange.of(folder, key, len(units), max(1, count)), joiner)
    load = Load(remote=catalog.remote or folder.remote)
    with runner.meter("join"):
        tallies = runner.results(
            _Sender(buckets, work.parts, barred), list(itertools.starmap(SendTask, enumerate(units))), load
        )
        buckets.exchange.relay(runner, load)
    own = View(holdout=view.holdout, fim=view.fim, joined=buckets)
    made = [
        Unit(own, JOINED, units[0].files[:1], first_number + at, size // max(1, count), start=at)
        for at in range(buckets.exchange.receivers)
    ]
    return made, list(zip(units, tallies, strict=True))
