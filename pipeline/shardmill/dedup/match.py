"""Finds the duplicates among partitions of documents, in bounded memory. The verdicts do not depend on the partitions.

1. Each partition sends its keys to buckets, which say what other partitions' documents it needs to see.
2. Those documents are sent to it, and it lists its pairs of similar ones.
3. One task passes over all pairs in order, with a bit for each document, and picks each duplicate's kept twin.
4. Each partition's verdicts are put beside its scan, as a file for the output's `dedup/`.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128

from shardmill.curation.similarity import Method, buckets_of, distinct, room_for_heads, similar_pairs, tags_of
from shardmill.dedup.partitions import BLOCKS_KEY, Fresh, Partition, Stored, signed_documents
from shardmill.engines import Load
from shardmill.engines.exchange import Addressed, Exchange, Footer, parcels_for, stored
from shardmill.engines.runner import Runner
from shardmill.errors import DamagedFile
from shardmill.hashing import fingerprint
from shardmill.output.curated import CAUSE, JUDGED, PLACE, TEXT, columns_of, table_of
from shardmill.output.files import File
from shardmill.output.index import parquet_chunks
from shardmill.records import to_json
from shardmill.sources.units import ROW_BITS
from shardmill.sources.verdicts import DUPLICATES, Block
from shardmill.storage import Location
from shardmill.storage.checked import CheckedWriter, read_footer
from shardmill.storage.parcels import Parcel, column_of, put, receive
from shardmill.texts import buffers, from_bytes, integers, nulls, starts_of, take, untouched

FORMAT_VERSION = 2
DUPLICATE, OF_EARLIER = "duplicate", "duplicate:earlier"
BYTES_PER_ROW = 2000  # of memory, for a partition
PLACE_MASK = (1 << ROW_BITS) - 1  # a document's number is its partition's, and then its place there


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
    """Its public methods are tasks."""

    folder: Location
    key: str
    method: Method
    partitions: Sequence[Partition]
    settled: int  # the partitions before this one hold only documents that are known to be kept
    exchanges: dict[str, Exchange]  # each is named after the method that gives its rows

    def _location(self, *name: str | int) -> Location:
        return self.folder / f"{fingerprint(self.key, *name)}.sent"

    def _documents(self, number: int) -> Any:
        return signed_documents(self.partitions[number], number, self.method)

    def _signed(self, documents: Any) -> Any:
        return self.method.signed(documents["signature"].combine_chunks(), documents["scope"].to_numpy())

    def keys(self, number: int) -> Addressed:
        from shardmill.curation.kernels.match import pass_over_middles

        tags, found = tags_of(signed := self._signed(self._documents(number))), []
        for keys in self.method.keys(signed):
            pass_over_middles(buckets_of(keys), tags, room_for_heads(), matters := np.ones(len(keys), bool))
            found.append((keys[matters], np.flatnonzero(matters)))
        keys, places = map(np.concatenate, zip(*found, strict=True))
        columns = {"key": keys.view(np.int64), "number": places + (number << ROW_BITS), "tag": tags[places]}
        table = pa.table({name: integers(values) for name, values in columns.items()})
        return table, (keys >> np.uint64(32)).astype(np.int64) % len(self.partitions)

    def needs(self, bucket: int) -> Addressed:
        from shardmill.curation.kernels.match import find_needs

        tables = self.exchanges["keys"].receive(bucket)
        numbers, tags = column_of(tables, "number", np.int64), column_of(tables, "tag", np.int64).astype(np.uint32)
        given = (buckets_of(column_of(tables, "key", np.uint64)), tags, numbers >> ROW_BITS, self.settled)
        needs = np.empty((find_needs(*given, room_for_heads(), np.empty((0, 2), np.int64)), 2), np.int64)
        find_needs(*given, room_for_heads(), needs)
        wanted = numbers[needs[:, 0]]
        return pa.table({"need": integers(needs[:, 1] << ROW_BITS | wanted & PLACE_MASK)}), wanted >> ROW_BITS

    def needed(self, number: int) -> Addressed:
        needs = distinct(column_of(self.exchanges["needs"].receive(number), "need", np.int64))
        return take(self._documents(number), needs & PLACE_MASK), needs >> ROW_BITS

    def pairs(self, number: int) -> int:
        """Stores its pairs, and where their partners were read. Returns its number of documents."""

        def write(writer: CheckedWriter) -> Footer:
            own = self._documents(number)
            others = self.exchanges["needed"].receive(number) if len(self.partitions) > 1 else []
            documents = pa.concat_tables([own, *others]).sort_by("number") if others else own
            numbers, signed = documents["number"].to_numpy(), self._signed(documents)
            first = int(np.searchsorted(numbers, number << ROW_BITS))
            later, earlier = similar_pairs(self.method, signed, first, first + len(own))
            columns = {"place": integers(later - first), "partner": integers(numbers[earlier])}
            scores = pa.table({"score": self.method.scores(signed, later, earlier)})
            tables = (pa.table(columns), scores, take(documents.drop_columns("signature"), distinct(earlier)))
            return {"documents": len(own), "outbox": [[at, *put(writer, one)] for at, one in enumerate(tables)]}

        return stored(self._location("pairs", number), write)["documents"]

    def _of_pairs(self, number: int, table: int) -> Any:
        return receive(parcels_for(table, self._location("pairs", number)))[0]

    def decide(self, sizes: Sequence[int]) -> int:
        """Stores which pairs of each fresh partition are a duplicate and its twin. Returns their number."""
        from shardmill.curation.kernels.match import decide

        def write(writer: CheckedWriter) -> Footer:
            starts = starts_of([0] * self.settled + list(sizes)) + 1  # the first bit stands for all that are settled
            removed, outbox, total = untouched(int(starts[-1]) // 8 + 1, np.uint8), [], 0
            for number in range(self.settled, len(self.partitions)):
                places, partners = (one.to_numpy() for one in self._of_pairs(number, 0).columns)
                homes, chosen = partners >> ROW_BITS, np.empty(len(places), bool)
                bits = (starts[homes] + (partners & PLACE_MASK)) * (homes >= self.settled)
                decide(places + starts[number], bits, removed, chosen)
                outbox.append(put(writer, pa.table({"pair": integers(np.flatnonzero(chosen))})))
                total += int(chosen.sum())
            return {"parcels": outbox, "duplicates": total}

        return stored(self._location("chosen"), write)["duplicates"]

    def _chosen(self, number: int) -> Any:
        location = self._location("chosen")
        return Parcel(location, *read_footer(location)["parcels"][number - self.settled]).read()["pair"].to_numpy()

    def counts(self, number: int) -> Addressed:
        twins = np.zeros(0, np.int64)
        if number >= self.settled:
            twins = self._of_pairs(number, 0)["partner"].to_numpy()[self._chosen(number)]
        twins, counts = np.unique(twins, return_counts=True)
        return pa.table({"place": integers(twins & PLACE_MASK), "count": integers(counts)}), twins >> ROW_BITS

    def _verdicts(self, number: int) -> tuple[Any, Any]:
        """The duplicates' places, and a table of their causes."""
        (pairs, scores, partners), chosen = (self._of_pairs(number, at) for at in range(3)), self._chosen(number)
        places = np.searchsorted(partners["number"].to_numpy(), pairs["partner"].to_numpy()[chosen])
        twins = columns_of(take(partners, places))
        causes = {f"matched_{name}": twins[name] for name, _ in PLACE} | {
            "reason": take(from_bytes([DUPLICATE.encode(), OF_EARLIER.encode()]), twins["is_foreign"].to_numpy()),
            "score": take(scores["score"].combine_chunks(), chosen),
        }
        return pairs["place"].to_numpy()[chosen], table_of(pa.schema(CAUSE), causes, len(chosen))

    def file(self, number: int) -> Footer:
        location = self._location("file", number)
        if File(**stored(location, lambda _: self._write_file(number))["file"]).problem(self.folder):
            location.delete()
            raise DamagedFile(location.url)
        return read_footer(location)

    def _write_file(self, number: int) -> Footer:
        import pyarrow.compute as pc

        partition, counts = self.partitions[number], self.exchanges["counts"].receive(number)
        assert isinstance(partition, Fresh)
        (gone, verdicts), room = self._verdicts(number), sum(one.rows for one in partition.stretches)
        duplicates = np.bincount(column_of(counts, "place", np.int64), column_of(counts, "count", np.int64), room)
        tables, blocks, first, within = [], [], 0, Counter[str]()
        for stretch, columns in zip(partition.stretches, partition.blocks(), strict=True):
            stop, source = first + len(columns["row"]) - columns["signature"].null_count, stretch.origin.source
            own = slice(*np.searchsorted(gone, [first, stop]))
            table = _judged(columns, verdicts[own], gone[own] - first, duplicates[first:stop])
            tables.append(table)
            blocks.append(_block(source, table, stretch.is_rewritten))
            is_own = pc.and_(
                pc.equal(verdicts[own]["reason"], DUPLICATE), pc.equal(verdicts[own]["matched_source"], source)
            )
            within[source] += pc.sum(is_own).as_py() or 0
            first = stop
        schema = JUDGED.with_metadata(JUDGED.metadata | {BLOCKS_KEY: json.dumps(blocks)})
        options = {
            "write_page_checksum": True,
            "write_statistics": False,
            "use_dictionary": ["source", "file", "reason"],
        }
        options["compression"] = {name: "zstd" for name in schema.names if name != "signature"}
        name = f"{fingerprint(self.key, number)}.parquet"
        file = File.write(self.folder, name, parquet_chunks(schema, tables, **options))
        return {"file": to_json(file), "within": within}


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
) -> tuple[list[File], Counter[str]]:
    """Returns a file in `folder` for each fresh partition; and by source, how many go for another of its own."""
    if not fresh:
        return [], Counter()
    partitions: list[Partition] = [*kept, *fresh]
    key = fingerprint(FORMAT_VERSION, method, [one.key for one in partitions])
    numbers = range(len(kept), len(partitions))
    count, names = len(partitions), ("keys", "needs", "needed", "counts")
    exchanges = {name: Exchange.of(folder, fingerprint(key, name), count, count) for name in names}
    matcher = Matcher(folder, key, method, partitions, len(kept), exchanges)
    rows = max(sum(stretch.rows for stretch in one.stretches) for one in fresh)
    load = Load(remote=folder.remote, light=len(partitions) == 1, memory=(512 << 20) + BYTES_PER_ROW * rows)
    with runner.meter("match", 5) as meter:
        for name in names[:3]:
            if len(partitions) > 1:
                exchanges[name].run(runner, getattr(matcher, name), load)
            meter.advance(1)
        sizes = runner.results(matcher.pairs, numbers, load)
        (duplicates,) = runner.results(matcher.decide, [sizes], load._replace(memory=load.memory + sum(sizes) // 8))
        meter.note = f"{duplicates:,} duplicate(s)"
        meter.advance(1)
        exchanges["counts"].run(runner, matcher.counts, load)
        footers = runner.results(matcher.file, numbers, load)
        meter.advance(1)
    return [File(**one["file"]) for one in footers], sum((Counter(one["within"]) for one in footers), Counter())
