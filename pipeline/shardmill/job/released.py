"""What releases 0.1 and 0.2 stored, in today's terms. Nothing else knows their records.

Their `_layout` lists uses, which are some documents of a unit, and sections of slices of those. It is needed to tell
what they read, and to make a lost index file again.
"""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from shardmill.engines import Load
from shardmill.engines.runner import Runner
from shardmill.errors import ShardmillError
from shardmill.hashing import random_keys
from shardmill.mixture.sections import RunPlan, ShardPlan
from shardmill.mixture.slices import BANDS, NO_SLICES
from shardmill.output.folder import LAYOUT, MANIFEST, WORK, Naming, OutputFolder
from shardmill.output.manifest import Manifest, Run, RunSource, Shard
from shardmill.parts.accounts import DIGEST, NO_DIGEST, Account, Reads, read_row
from shardmill.parts.batches import Batch
from shardmill.parts.encoding import LEFT_OUT, NO_TOKENS, Marks, Turns, UnitEncoder
from shardmill.records import to_json
from shardmill.shards.arrangement import arrange
from shardmill.shards.rereading import input_changed
from shardmill.shards.writing import ShardWriter
from shardmill.sources.documents import tally_of
from shardmill.sources.inputs import Input
from shardmill.sources.reads import FORMATS, HELD_OUT, WIDTH, unit_from_row
from shardmill.sources.units import Tally, Unit
from shardmill.storage.checked import Arrays
from shardmill.texts import starts_of

if TYPE_CHECKING:
    from shardmill.job.record import Record

SLICE = np.dtype([("first", "<i8"), ("documents", "<u4"), ("tokens", "<u4")])
EVERYTHING = {"row_edges": [0], "key_edges": [0], "values": [[1]]}
RECEIPT = re.compile(rf"{WORK}/receipts-[0-9a-f]{{32}}/\d+\.json")


def _files(out: OutputFolder, config: Mapping[str, Any], shards: int | None, phases: int = 1) -> Iterator[str]:
    """Those of an unfinished run, whose record has only the number of its shards."""
    naming = Naming.of(config)
    for path in out.shard_paths(naming._replace(phases=max(phases, naming.phases))) if shards != 0 else ():
        number = re.search(r"(\d{6})\.[^/]*$", path)
        if shards is None or not number or int(number[1]) < shards:
            yield path
    receipts = (out.location.relative(entry.location) for entry in (out / WORK).walk(2))
    yield from filter(RECEIPT.fullmatch, receipts)


def converted(record: "Record", stored: Mapping[str, Any], out: OutputFolder, manifest: Manifest | None) -> "Record":
    """An unfinished job starts again, and so does an unfinished append."""
    layout = f"{LAYOUT}.{record.appends}" if record.appends else LAYOUT
    if manifest is None:
        if record.appends:
            raise ShardmillError(f"{out / MANIFEST} is lost, and an earlier release appended to it. Restore that file.")
        files = [layout, *_files(out, record.config, stored.get("shards"))]
        return replace(record, files=files, may_change=True, is_of_earlier_release=True)
    files, pending = [layout], stored.get("pending")
    if pending:
        files += [
            f"{LAYOUT}.{record.appends + 1}",
            *_files(out, record.config, pending["shards"], pending.get("phases", 1)),
        ]
    sources = [
        RunSource(len(manifest.inputs[one["name"]].files), one["max_epochs"], one["max_documents"])
        for one in manifest.config["sources"]
    ]
    return replace(record, files=files, runs=[Run(0, sources, [], any(one.mask for one in manifest.shards), layout)])


class _Use(NamedTuple):
    row: list[int]  # its unit's
    documents: int
    grid: Mapping[str, Any]  # which of them, by bands of rows and of keys
    is_opening: bool  # release 0.1 took a unit's first documents, also those without tokens


def _uses(layout: Arrays) -> list[_Use]:
    notes, rows = layout.notes, layout.arrays["uses"].tolist()
    if notes["format_version"] > 1:
        return [_Use(row[:WIDTH], row[WIDTH], notes["grids"][row[-2]], bool(row[-1])) for row in rows]
    uses = []
    for source, documents, _, kind, file, files, size, start, stop, first_row, count, cap in rows:
        bounds = [size, start, stop, first_row, first_row + count if count >= 0 else -1, count, cap, 0, -1]
        uses.append(
            _Use([source, FORMATS.index(notes["formats"][kind]), file, files, 0, *bounds], documents, EVERYTHING, True)
        )
    return uses


def vouchers(layout: Arrays) -> NDArray[np.int64] | None:
    """Rows of reads, or None if it kept no digests."""
    return None if any(use.is_opening for use in _uses(layout)) else layout.arrays["reads"].reshape(-1, DIGEST + 1)


def _account(source: int, read: Sequence[tuple[Unit, Tally]], notes: Sequence[Counter[str]]) -> Account:
    """The notes, which were kept only as sums, go with the last unit."""
    rows, details = [], []
    for at, (unit, tally) in enumerate(read):
        for side in (False, True) if at == len(read) - 1 and notes[1] else (False,):
            rows.append(read_row(source, unit, replace(tally, digest=NO_DIGEST), side, BANDS))
            details.append(json.dumps([to_json(Tally.sum([tally])), notes[side] if at == len(read) - 1 else {}]))
    (account := Account()).add([Reads.of(rows, details)])
    return account


def accounts(layout: Arrays, inputs: Sequence[Input], runner: Runner) -> list[Account]:
    uses, found, reads = _uses(layout), [], vouchers(layout)
    plain = [replace(one, verdicts=None) for one in inputs]
    for source, stored in enumerate(layout.notes.get("accounts") or layout.notes["sources"]):
        own = [use for use in uses if use.row[0] == source]
        if "units" in stored:
            read = [(unit_from_row([source, *row[1:]], plain)[1], Tally.from_json(one)) for row, one in stored["units"]]
            noted, held = Counter(stored["noted"]), Counter[str]()
            left_out = stored["validated"] - sum(use.documents for use in own if use.row[4] == HELD_OUT)
            for kind in LEFT_OUT:
                held[kind] = min(noted[kind], left_out - held.total())
        else:  # release 0.1 did not record what it read
            units = list(dict.fromkeys(unit_from_row(use.row, plain)[1] for use in own))
            tallies = runner.results(tally_of, units, Load(remote=any(one.file.location.remote for one in units)))
            read, held = list(zip(units, tallies, strict=True)), Counter()
            noted = Counter({NO_TOKENS: stored["tally"]["skipped"].get(NO_TOKENS, 0)})
        found.append(_account(source, read, (noted - held, +held)))
        found[-1].others = [] if reads is None else [reads[reads[:, 0] == source]]
        if reads is None:  # what was read just now vouches for the input from here on
            rows = [
                read_row(source, unit, tally, False, BANDS)[: DIGEST + 1]
                for unit, tally in read
                if tally.digest and "units" not in stored
            ]
            found[-1].others = [np.array(rows, np.int64).reshape(-1, DIGEST + 1)]
    return found


class Remaking(NamedTuple):
    plan: RunPlan
    fragments: list[
        tuple[int, Unit, _Use, int, int]
    ]  # a source, a use's unit and that use, a first document and a count
    stem: str
    shard: Shard

    def __str__(self) -> str:
        return f"shard {self.plan.shards[0].number}"


def remakings(
    layout: Arrays, manifest: Manifest, inputs: Sequence[Input], stems: Mapping[int, str]
) -> Iterator[Remaking]:
    """For the shards whose stems are given."""
    uses, size, number = _uses(layout), manifest.shard_tokens, 0
    use_starts = starts_of([use.documents for use in uses])
    for at, section in enumerate(layout.notes.get("sections") or [layout.notes]):
        slices = layout.arrays[f"slices {at}" if "sections" in layout.notes else "slices"].view(SLICE)
        edges, starts = np.arange(len(slices) + 1), starts_of(slices["tokens"])
        if manifest.pack:
            edges, starts = layout.arrays[f"groups {at}"].T * [[1], [manifest.pack]]
        for start in range(0, section["tokens"], size):
            if (number := number + 1) - 1 not in stems:
                continue
            shard = manifest.shards[number - 1]
            low, high = np.searchsorted(starts, [start, start + shard.tokens - 1], "right") - 1
            pairs = itertools.pairwise(edges[low : high + 2].tolist())
            groups = [(first, int(slices["documents"][first:stop].sum())) for first, stop in pairs]
            plan = ShardPlan(number - 1, shard.split, start - int(starts[low]), shard.tokens, section["tokens"] - start)
            fragments = []
            for first, count, _ in slices[edges[low] : edges[high + 1]].tolist():
                for use in range(
                    np.searchsorted(use_starts, first, "right") - 1, np.searchsorted(use_starts, first + count)
                ):
                    begin, end = np.clip([first, first + count], *use_starts[use : use + 2]) - use_starts[use]
                    fragments.append((*unit_from_row(uses[use].row, inputs), uses[use], int(begin), int(end - begin)))
            yield Remaking(RunPlan([plan], NO_SLICES, 0, groups), fragments, stems[number - 1], shard)


def seeds_of(one: Input) -> list[int]:
    """Of each file's keys, from its bare name."""
    seeds, namesakes = [], Counter[str]()
    for file in one.recorded.files:
        stem = file.path.rpartition("/")[2].partition(".")[0]
        seeds.append(xxh3_64_intdigest(stem.encode(errors="replace"), namesakes[stem]) >> 1)
        namesakes[stem] += 1
    return seeds


@dataclass(frozen=True)
class Remaker:
    writer: ShardWriter
    encoder: UnitEncoder
    seed: int | None
    seeds: Sequence[Sequence[int]]  # by source and file

    def _documents(self, source: int, unit: Unit, use: _Use) -> Batch:
        seed = 0 if unit.scope < 0 else self.seeds[source][unit.file_number]

        def choose(marks: Marks) -> NDArray[np.bool_]:
            rows = marks.rows
            keys = (random_keys(rows + unit.row_range.first, "draw", seed) >> np.uint64(2)).astype(np.int64)
            bands = (
                np.searchsorted(use.grid[name], values, "right") - 1
                for name, values in (("row_edges", rows), ("key_edges", keys))
            )
            return np.array(use.grid["values"])[tuple(bands)] > 0

        found = []
        for encoded in replace(self.encoder, is_kept=False).batches(unit, Tally(), choose, Turns()):
            batch = encoded.batch(self.encoder.dtype)
            found.append(
                batch.take(np.flatnonzero(batch.table["tokens"] if use.is_opening else ~encoded.is_left_out)).compact()
            )
        if sum(len(one.table) for one in found) < use.documents:
            raise input_changed(unit)
        documents = Batch.of_all(found)
        documents.table["address"] = unit.addresses[0] + (documents.table["address"] << unit.row_shift)
        documents.table["owner"] = source
        return documents

    def __call__(self, task: Remaking) -> Shard:
        by_use: dict[int, Batch] = {}
        for source, unit, use, *_ in task.fragments:
            by_use[id(use)] = by_use.get(id(use)) or self._documents(source, unit, use)
        documents = Batch.of_all(
            [by_use[id(use)].take(slice(first, first + count)) for _, _, use, first, count in task.fragments]
        )
        (shard,) = arrange(task.plan, documents, self.writer.pack, self.seed)
        return self.writer.write(shard, task.stem, bool(task.shard.mask), task.shard.phase)
