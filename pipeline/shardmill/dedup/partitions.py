"""Runs of documents whose signatures fit in memory together: those of a scan, or those that an output has kept."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from shardmill.curation.similarity import Method
from shardmill.dedup.scan import Stretch
from shardmill.engines import Load
from shardmill.engines.exchange import Addressed, Exchange
from shardmill.engines.runner import Runner, take_until
from shardmill.hashing import fingerprint
from shardmill.output.curated import PLACE, columns_of, opened, table_of
from shardmill.output.folder import OutputFolder
from shardmill.output.index import FILES, Paths, addresses_in, input_rows, paths_of, read_index
from shardmill.output.manifest import Manifest
from shardmill.sources.units import ROW_BITS
from shardmill.sources.verdicts import Block, StoredBlock
from shardmill.storage import Location
from shardmill.storage.parcels import column_of, receive
from shardmill.texts import integers, nulls, take

LEAST_ROWS, MOST_ROWS = 1 << 18, 1 << 21  # of a partition
USUAL_PARTITIONS = 1024  # past this many they grow
MOST_STRETCHES = 1024
SHARDS_PER_TASK = 32
BLOCKS_KEY = b"shardmill.blocks"
# A document that is compared. Its number is its partition's, and then its own there.
SIGNED = pa.schema(
    [*PLACE, ("signature", pa.large_binary()), *((name, pa.int64()) for name in ("number", "scope", "is_foreign"))]
)


class Fresh(NamedTuple):
    stretches: list[Stretch]

    @property
    def key(self) -> Any:
        return [(parcel.location.name, parcel.start, origin) for parcel, _, origin, _ in self.stretches]

    def blocks(self) -> Iterator[dict[str, Any]]:
        tables = receive([one.parcel for one in self.stretches])
        return (one.origin.placed(table) for one, table in zip(self.stretches, tables, strict=True))


def _source_key(name: str) -> int:
    return xxh3_64_intdigest(name.encode(errors="replace")) >> 1


class Stored(NamedTuple):
    """A file in an output's `dedup/`."""

    location: Location
    key: Any
    is_foreign: bool = False  # of another output
    written: tuple[Exchange, int] | None = None  # brings it the addresses of those that are in that output's shards

    def blocks(self) -> Iterator[dict[str, Any]]:
        written = self.written[0].receive(self.written[1]) if self.written else []
        with opened(self.location) as file:
            for group in range(file.num_row_groups):
                table = file.read_row_group(
                    group, [*(name for name, _ in PLACE), "address", "signature"], use_threads=False
                )
                if self.written:
                    sources, addresses = (column_of(written, name, np.int64) for name in ("source", "address"))
                    own = addresses[sources == _source_key(table["source"][0].as_py())]
                    is_written = np.isin(table["address"].to_numpy(), own)
                    table = take(table, np.flatnonzero(is_written))
                yield columns_of(table)


Partition = Fresh | Stored


def partitions_of(stretches: Sequence[Stretch]) -> list[Fresh]:
    size = min(MOST_ROWS, max(LEAST_ROWS, sum(one.rows for one in stretches) // USUAL_PARTITIONS))
    left, partitions = iter(stretches), []
    while some := take_until(left, lambda one: max(one.rows, size // MOST_STRETCHES), size):
        partitions.append(Fresh(some))
    return partitions


def signed_documents(partition: Partition, number: int, method: Method) -> Any:
    """Those that passed the filters, or that an output has kept."""
    tables, first, is_foreign = [SIGNED.empty_table()], number << ROW_BITS, getattr(partition, "is_foreign", False)
    for columns in partition.blocks():
        if len(places := np.flatnonzero(~nulls(columns["signature"]))):
            scope = 0 if is_foreign else method.scope(columns["source"][0].as_py())
            columns = {name: take(columns[name], places) for name in SIGNED.names if name in columns}
            numbers = {"number": first + np.arange(len(places)), "scope": scope, "is_foreign": is_foreign}
            columns |= {name: integers(np.broadcast_to(value, len(places))) for name, value in numbers.items()}
            tables.append(table_of(SIGNED, columns, len(places)))
            first += len(places)
    return pa.concat_tables(tables).combine_chunks()


def stored_blocks(location: Location) -> list[StoredBlock]:
    with opened(location) as file:
        blocks = json.loads(file.schema_arrow.metadata[BLOCKS_KEY])
    return [StoredBlock(Block(*block), location, group) for group, block in enumerate(blocks)]


@dataclass(frozen=True)
class _IndexSender:
    """Sends the address of each document in some shards to the stored file that has its signature."""

    out: OutputFolder
    shards: int
    paths: Paths
    starts: dict[str, NDArray[np.int64]]  # by source: rows of (a block's first address, its stored file)

    def __call__(self, task: int) -> Addressed:
        shards = range(self.shards)[task * SHARDS_PER_TASK :][:SHARDS_PER_TASK]
        columns = ["source", "file", "row", FILES]
        index = pa.concat_tables([input_rows(read_index(self.out, shard, columns)) for shard in shards])
        found = [np.zeros((3, 0), np.int64)]
        owners, every = addresses_in(index, self.paths)
        for source, starts in self.starts.items():
            addresses = every[owners == list(self.paths).index(source)]
            receivers = starts[np.searchsorted(starts[:, 0], addresses, "right") - 1, 1]
            found.append(np.stack([np.full(len(addresses), _source_key(source)), addresses, receivers]))
        sources, addresses, receivers = np.concatenate(found, axis=1)
        return pa.table({"source": integers(sources), "address": integers(addresses)}), receivers


def only_written(
    runner: Runner, stored: Sequence[Stored], out: OutputFolder, manifest: Manifest, work: Location
) -> list[Stored]:
    """An output may have kept more documents than it needed. Those are in no shard, and must make no other one go."""
    starts = defaultdict(list)
    load = Load(remote=out.location.remote, light=True)
    for at, blocks in enumerate(runner.results(stored_blocks, [one.location for one in stored], load)):
        for block, *_ in blocks:
            starts[block.source].append((block.first, at))
    key, shards = fingerprint("written", [file.sha256 for file in manifest.files()]), len(manifest.shards)
    exchange = Exchange.of(work, key, -(-shards // SHARDS_PER_TASK), len(stored))
    sender = _IndexSender(
        out, shards, paths_of(manifest.inputs), {source: np.array(rows) for source, rows in starts.items()}
    )
    exchange.run(runner, sender, Load(remote=out.location.remote or work.remote))
    return [one._replace(key=(one.key, key), written=(exchange, at)) for at, one in enumerate(stored)]
