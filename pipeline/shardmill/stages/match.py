"""Finds the duplicates among partitions of documents, in bounded memory and with the verdicts of one pass in order.

1. Each partition sends its distinct band keys to buckets.
2. A bucket tells each partition which of its keys a later one has, and which partition is the next with each.
3. The partitions are judged in turn. Each passes its kept documents, and those that it was passed, along these links.
4. Each partition's verdicts are put beside its scan, as a file for the output's `dedup/`.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128

from shardmill.curation.minhash import Matched, Method
from shardmill.engines import Load
from shardmill.errors import DamagedFile
from shardmill.hashing import fingerprint
from shardmill.output.curated import CAUSE, JUDGED, PLACE, TEXT, columns_of, table_of
from shardmill.output.files import File
from shardmill.output.index import parquet_chunks
from shardmill.records import to_json
from shardmill.sources.units import ROW_BITS
from shardmill.sources.verdicts import DUPLICATES, Block
from shardmill.stages.parcels import Parcel, Post, by_destination, column_of, put, receive, send
from shardmill.stages.partitions import BLOCKS_KEY, Fresh, Partition, Stored, signatures_of, signed_documents
from shardmill.stages.runner import Runner
from shardmill.storage import Location
from shardmill.storage.checked import CheckedWriter, create_checked, read_footer
from shardmill.storage.store import get_or_make
from shardmill.texts import buffers, from_bytes, integers, nulls, take

FORMAT_VERSION = 1
DUPLICATE, OF_EARLIER = "duplicate", "duplicate:earlier"
VERDICTS = pa.schema([*CAUSE, ("place", pa.int64())])
BYTES_PER_ROW = 2000  # of memory, for a partition
Footer = dict[str, Any]


class Task(NamedTuple):
    action: str  # a method of Matcher
    number: int
    partition: Partition | None = None
    inbox: Sequence[Parcel] = ()
    other_inbox: Sequence[Parcel] = ()

    def __str__(self) -> str:
        return f"finding duplicates ({self.action} {self.number})"


def _digest(*columns: Any) -> str:
    digest = xxh3_128()
    for column in (one.combine_chunks() if isinstance(one, pa.ChunkedArray) else one for one in columns):
        digest.update(nulls(column).tobytes())
        if (column := column.drop_null()).type == TEXT:
            data, offsets = buffers(column)
            digest.update(np.diff(offsets).tobytes() + data[offsets[0] : offsets[-1]].tobytes())
        else:
            digest.update(repr(column.to_pylist()).encode() if column.type.num_fields else column.to_numpy().tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class Matcher:
    folder: Location
    key: str
    method: Method
    settled: int  # the partitions before this one hold only documents that are known to be kept
    buckets: int

    def location(self, task: Task) -> Location:
        return self.folder / f"{fingerprint(self.key, task.action, task.number)}.sent"

    def __call__(self, task: Task) -> Footer:
        def read(location: Location) -> Footer:
            footer = read_footer(location, check_all=True)
            if "file" in footer and File(**footer["file"]).problem(self.folder):
                raise DamagedFile(location.url)
            return footer

        def make(location: Location) -> Footer:
            action: Callable[[Task, CheckedWriter], Footer] = getattr(self, task.action)
            with create_checked(location) as writer:
                writer.footer = action(task, writer)
            return writer.footer

        return get_or_make(self.location(task), read, make).value

    def _documents(self, task: Task) -> Any:
        assert task.partition is not None
        return signed_documents(task.partition, task.number, self.method)

    def keys(self, task: Task, writer: CheckedWriter) -> Footer:
        keys = np.sort(self.method.keys(*signatures_of(self._documents(task), self.method)), axis=None)
        keys = keys[np.append(True, keys[1:] != keys[:-1])[: len(keys)]]
        table = pa.table({"key": integers(keys.view(np.int64))}, metadata={"partition": str(task.number)})
        edges = [
            *np.searchsorted(keys, np.arange(self.buckets, dtype=np.uint64) * ((2**64 - 1) // self.buckets)),
            len(keys),
        ]
        return {"keys": [[to, *put(writer, table[edges[to] : edges[to + 1]])] for to in range(self.buckets)]}

    def links(self, task: Task, writer: CheckedWriter) -> Footer:
        tables = receive(task.inbox)
        keys = column_of(tables, "key", np.uint64)
        senders = np.repeat([int(one.schema.metadata[b"partition"]) for one in tables], [len(one) for one in tables])
        order = np.argsort(keys, kind="stable")
        keys, senders = keys[order], senders[order]
        # Settled partitions need nothing, so links lead past them.
        open_places = np.where(senders >= self.settled, np.arange(len(keys)), len(keys))
        following = np.minimum.accumulate(open_places[::-1])[::-1][1:]
        linked = np.flatnonzero(following < len(keys))
        linked = linked[keys[following[linked]] == keys[linked]]
        table = pa.table({"key": integers(keys[linked].view(np.int64)), "next": integers(senders[following[linked]])})
        return {"links": send(writer, table, senders[linked])}

    def judge(self, task: Task, writer: CheckedWriter) -> Footer:
        own, links = self._documents(task), receive(task.inbox)
        passed = pa.concat_tables([own[:0], *receive(task.other_inbox)])
        passed = take(passed, np.unique(passed["number"].to_numpy(), return_index=True)[1])
        documents = pa.concat_tables([passed, own]).combine_chunks()
        settled = len(documents) if task.number < self.settled else len(passed)
        matched, keys = (
            Matched(self.method, *signatures_of(documents, self.method), settled),
            column_of(links, "key", np.uint64),
        )
        kept = [
            [to, *put(writer, take(documents, matched.kept_under(keys[places])))]
            for to, places in by_destination(column_of(links, "next", np.int64))
        ]
        gone = np.flatnonzero(matched.twins >= 0)
        twins = columns_of(take(documents.drop_columns("signature"), matched.twins[gone]))
        verdicts = {f"matched_{name}": twins[name] for name, _ in PLACE} | {
            "reason": take(from_bytes([DUPLICATE.encode(), OF_EARLIER.encode()]), twins["is_foreign"].to_numpy()),
            "score": pa.array(self.method.similarity(matched.equal[gone])),
            "place": integers(gone - len(passed)),
        }
        numbers, counts = np.unique(twins["number"].to_numpy(), return_counts=True)
        counted = pa.table({"place": integers(numbers % (1 << ROW_BITS)), "count": integers(counts)})
        return {
            "kept": kept,
            "verdicts": [[task.number, *put(writer, table_of(VERDICTS, verdicts, len(gone)))]],
            "counts": send(writer, counted, numbers >> ROW_BITS),
            "duplicates": len(gone),
        }

    def file(self, task: Task, _: CheckedWriter) -> Footer:
        assert isinstance(task.partition, Fresh)
        verdicts, counts = task.inbox[0].read(), receive(task.other_inbox)
        gone = verdicts["place"].to_numpy()
        room = sum(one.rows for one in task.partition.stretches)
        duplicates = np.bincount(column_of(counts, "place", np.int64), column_of(counts, "count", np.int64), room)
        tables, blocks, first = [], [], 0
        for stretch, columns in zip(task.partition.stretches, task.partition.blocks(), strict=True):
            stop = first + len(columns["row"]) - columns["signature"].null_count
            own = slice(*np.searchsorted(gone, [first, stop]))
            table = _judged(columns, verdicts[own], gone[own] - first, duplicates[first:stop])
            tables.append(table)
            blocks.append(_block(stretch.origin.source, table, stretch.is_rewritten))
            first = stop
        schema = JUDGED.with_metadata(JUDGED.metadata | {BLOCKS_KEY: json.dumps(blocks)})
        options = {
            "write_page_checksum": True,
            "write_statistics": False,
            "use_dictionary": ["source", "file", "reason"],
        }
        options["compression"] = {name: "zstd" for name in schema.names if name != "signature"}
        name = f"{fingerprint(self.key, task.number)}.parquet"
        return {"file": to_json(File.write(self.folder, name, parquet_chunks(schema, tables, **options)))}


def _judged(columns: dict[str, Any], verdicts: Any, gone: Any, duplicates: Any) -> Any:
    """A block of the scan, with its duplicates marked. `gone` and `duplicates` count through its signed rows."""
    import pyarrow.compute as pc

    rows, signed = len(columns["row"]), np.flatnonzero(~nulls(columns["signature"]))
    is_gone, counts = np.zeros(rows, bool), np.zeros(rows, np.int64)
    is_gone[signed[gone]], counts[signed] = True, duplicates
    mask = pa.array(is_gone)
    marked = {name: pc.replace_with_mask(columns[name], mask, verdicts[name].combine_chunks()) for name, _ in CAUSE}
    marked |= {"signature": pc.if_else(mask, None, columns["signature"]), DUPLICATES: integers(counts)}
    return table_of(JUDGED, columns | marked, rows)


def _block(source: str, table: Any, is_rewritten: bool) -> Block:
    addresses = table["address"].to_numpy()
    gone = take(table, places := np.flatnonzero(~nulls(table["reason"].combine_chunks())))
    removed = _digest(integers(addresses[places] - addresses[0]), gone["reason"], gone["items"]) if len(gone) else ""
    matches = _digest(*(gone[name] for name, _ in CAUSE), table[DUPLICATES])
    return Block(source, int(addresses[0]), int(addresses[-1]) + 1, removed, matches, is_rewritten)


def match(
    runner: Runner, folder: Location, method: Method, kept: Sequence[Stored], fresh: Sequence[Fresh]
) -> list[File]:
    """Returns a file in `folder` for each fresh partition."""
    if not fresh:
        return []
    partitions: list[tuple[int, Partition]] = list(enumerate([*kept, *fresh]))
    key = fingerprint(FORMAT_VERSION, method, [one.key for _, one in partitions])
    matcher = Matcher(folder, key, method, len(kept), buckets=len(partitions))
    posts = {name: Post() for name in ("keys", "links", "kept", "verdicts", "counts")}
    rows = max(sum(stretch.rows for stretch in one.stretches) for one in fresh)
    load = Load(remote=folder.remote, light=len(partitions) == 1, memory=(512 << 20) + BYTES_PER_ROW * rows)

    def run(tasks: list[Task]) -> list[Footer]:
        footers = runner.results(matcher, tasks, load)
        for task, footer in zip(tasks, footers, strict=True):
            for name in posts.keys() & footer.keys():
                posts[name].add(matcher.location(task), footer[name])
        meter.advance(len(tasks))
        return footers

    def judging(number: int, partition: Partition) -> Task:
        return Task("judge", number, partition, posts["links"].collect(number), posts["kept"].collect(number))

    with runner.meter("match", 3 * len(partitions) + len(fresh)) as meter:
        if len(partitions) > 1:
            run([Task("keys", *one) for one in partitions])
            run([Task("links", to, None, posts["keys"].collect(to)) for to in range(matcher.buckets)])
        run([judging(*one) for one in partitions[: len(kept)]])
        duplicates = sum(run([judging(*one)])[0]["duplicates"] for one in partitions[len(kept) :])
        meter.note = f"{duplicates:,} duplicate(s)"
        filing = [
            Task("file", number, partition, posts["verdicts"].collect(number), posts["counts"].collect(number))
            for number, partition in partitions[len(kept) :]
        ]
        return [File(**footer["file"]) for footer in run(filing)]
