"""The pass over everything that deduplication needs. It stores each document's signature, or why it was removed."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.curation.losses import check_losses
from shardmill.curation.removals import Origin
from shardmill.curation.similarity import Method
from shardmill.engines import Load
from shardmill.engines.runner import LARGE_WAVE, Runner, run_waves_together
from shardmill.hashing import fingerprint
from shardmill.output.curated import REMOVALS, columns_of, table_of
from shardmill.sources.catalog import Catalog
from shardmill.sources.documents import read_documents
from shardmill.sources.ledger import REWRITTEN
from shardmill.sources.units import Tally, Unit
from shardmill.storage import Location
from shardmill.storage.checked import CheckedWriter, create_checked, read_footer
from shardmill.storage.parcels import Parcel, put
from shardmill.storage.store import get_or_make
from shardmill.texts import from_buffers, integers

FORMAT_VERSION = 2
BLOCK_ROWS = 1 << 15
SCANNED = REMOVALS.append(pa.field("signature", pa.large_binary()))


class _BlockWriter:
    """Rows come in order, except that a batch's removed rows come just before its others."""

    def __init__(self, writer: CheckedWriter) -> None:
        self._writer, self._held, self._removed = writer, SCANNED.empty_table(), SCANNED.empty_table()
        self.blocks: list[list[int]] = []  # a start, a stop, and the number of rows

    def add_removed(self, table: Any) -> None:
        self.add(SCANNED.empty_table())
        self._removed = table_of(SCANNED, columns_of(table), len(table))

    def add(self, table: Any, least: int = BLOCK_ROWS) -> None:
        table = pa.concat_tables([self._removed, table]).sort_by("row") if len(self._removed) else table
        self._held, self._removed = pa.concat_tables([self._held, table]), SCANNED.empty_table()
        while len(self._held) >= least:
            block, self._held = self._held[:BLOCK_ROWS], self._held[BLOCK_ROWS:]
            self.blocks.append([*put(self._writer, block), len(block)])


class Scanned(NamedTuple):
    location: Location
    tally: Tally
    blocks: list[list[int]]
    reused: bool


@dataclass(frozen=True, slots=True)
class ScanTask:
    unit: Unit

    def run(self, scanner: "Scanner") -> Scanned:
        key = fingerprint(FORMAT_VERSION, scanner.method.name, self.unit.key)
        location = scanner.folder / f"{key}.scan"
        footer, reused = get_or_make(
            location, partial(read_footer, check_all=True), partial(self._scan, scanner.method)
        )
        return Scanned(location, Tally.from_json(footer["tally"]), footer["blocks"], reused)

    def _scan(self, method: Method, location: Location) -> dict[str, Any]:
        with create_checked(location) as file:
            tally, writer = Tally(), _BlockWriter(file)
            for batch in read_documents(self.unit, tally, writer.add_removed, is_scan=True):
                rows = method.signatures(batch)
                signatures = from_buffers(rows, np.arange(len(rows) + 1) * rows.shape[1], pa.large_binary())
                columns = {"row": integers(batch.rows), "signature": signatures}
                writer.add(
                    table_of(SCANNED, columns | ({} if batch.ids is None else {"id": batch.ids}), len(signatures))
                )
            writer.add(SCANNED.empty_table(), least=1)
            file.footer = {"tally": tally.to_json(), "blocks": writer.blocks}
        return file.footer

    def __str__(self) -> str:
        return str(self.unit)


@dataclass(frozen=True)
class Scanner:
    folder: Location
    method: Method

    def __call__(self, task: ScanTask) -> Scanned:
        return task.run(self)


class Stretch(NamedTuple):
    """A block of a scan."""

    parcel: Parcel
    rows: int
    origin: Origin
    is_rewritten: bool


class SourceScan(NamedTuple):
    stretches: list[Stretch]
    digests: list[tuple[Unit, int]]
    documents: int


def _source_scan(catalog: Catalog, done: list[tuple[Unit, Scanned]], first_file: int) -> SourceScan:
    check_losses(catalog, Tally.sum(one.tally for _, one in done))
    for unit, one in done:
        catalog.numbering.learn(unit, one.tally.next_number)
    found = SourceScan([], [], sum(one.tally.documents for unit, one in done if unit.file_number >= first_file))
    for unit, (_, one) in zip(catalog.numbering.number([unit for unit, _ in done]), done, strict=True):
        if unit.file_number >= first_file:
            origin = Origin.of(catalog.input, unit)
            rewritten = any(kind.startswith(REWRITTEN) for kind in one.tally.mended)
            found.stretches.extend(
                Stretch(Parcel(one.location, start, stop), rows, origin, rewritten) for start, stop, rows in one.blocks
            )
            found.digests.append((unit, one.tally.digest))
    return found


def scan(runner: Runner, scanner: Scanner, catalogs: Mapping[Catalog, int]) -> dict[str, SourceScan]:
    """Each catalog comes with the number of its first file that counts. The result is by source."""
    remote, reused = scanner.folder.remote or any(one.remote for one in catalogs), Counter[bool]()

    def run_wave(tasks: list[ScanTask]) -> list[Any]:
        def on_result(number: int, result: Scanned) -> Scanned:
            reused[result.reused] += 1
            meter.note = f"{reused[False]:,} units scanned, {reused[True]:,} reused"
            meter.advance(tasks[number].unit.size, 0 if result.reused else result.tally.bytes)
            return result

        meter.total += sum(task.unit.size for task in tasks)
        return runner.wave(scanner, tasks, Load(remote, pooled=len(tasks) >= LARGE_WAVE), on_result)

    with runner.meter("scan") as meter:
        done = run_waves_together({catalog: catalog.everything(ScanTask) for catalog in catalogs}, run_wave)
    return {one.source.name: _source_scan(one, done[one], first_file) for one, first_file in catalogs.items()}
