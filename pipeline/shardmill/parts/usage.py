"""How often an output's shards hold each document, from its index, so that an append can go on from there."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.engines import Load
from shardmill.engines.exchange import Addressed, Exchange, Footer, stored
from shardmill.engines.runner import Runner
from shardmill.hashing import fingerprint
from shardmill.output.folder import OutputFolder
from shardmill.output.index import Paths, addresses_in, read_index
from shardmill.output.manifest import Shard
from shardmill.sources.units import ROW_BITS
from shardmill.storage import Location
from shardmill.storage.checked import CheckedWriter, read_array, read_footer
from shardmill.storage.parcels import column_of
from shardmill.texts import integers, starts_of

NEVER_AGAIN = 1 << 30  # the count of a validation document
TASK_ROWS = 1 << 22
FENCE = 1024  # every so many addresses are in a file's footer
Numbers = NDArray[np.int64]


class SourceUse(NamedTuple):
    documents: int  # each once
    tokens: int  # that were trained on
    distinct_tokens: int
    counts: list[int]  # that some document has


@functools.lru_cache(64)
def _fence(location: Location) -> Numbers:
    return np.array(read_footer(location)["fence"], np.int64)


@dataclass(frozen=True)
class Usage:
    """A bucket has the documents of some adjoining files of a source, as sorted pairs of an address and a count."""

    folder: Location
    key: str
    files_per_bucket: list[int]  # by source
    first_buckets: list[int]

    def buckets(self, source: Any, addresses: Any) -> Any:
        return np.take(self.first_buckets, source) + (addresses >> ROW_BITS) // np.take(self.files_per_bucket, source)

    def location(self, bucket: int) -> Location:
        return self.folder / f"{fingerprint(self.key, bucket)}.sent"

    def between(self, source: int, first: int, stop: int) -> tuple[Numbers, Numbers]:
        found = [np.zeros((0, 2), np.int64)]
        for location in map(self.location, range(self.buckets(source, first), self.buckets(source, stop - 1) + 1)):
            fence = _fence(location)
            start = max(0, int(np.searchsorted(fence[:-1], first, "right")) - 1) * FENCE
            count = min(int(fence[-1]), int(np.searchsorted(fence[:-1], stop)) * FENCE) - start
            found.append(read_array(location, 16 * start, 2 * max(0, count), "<i8").reshape(-1, 2))
        addresses, counts = np.concatenate(found).T
        inside = (first <= addresses) & (addresses < stop)
        return addresses[inside], counts[inside]

    def counts(self, source: int, addresses: Numbers) -> Numbers:
        """`addresses` rise."""
        used, counts = self.between(source, int(addresses[0]), int(addresses[-1]) + 1)
        places = np.searchsorted(used, addresses)
        return np.append(counts, 0)[places] * (np.append(used, -1)[places] == addresses)


@dataclass(frozen=True)
class _Counter:
    out: OutputFolder
    paths: Paths
    batches: list[list[tuple[int, bool]]]  # shards, and whether each is for validation
    usage: Usage
    exchange: Exchange

    def send(self, batch: int) -> Addressed:
        found = []
        for shard, is_validation in self.batches[batch]:
            index = read_index(self.out, shard)
            sources, addresses = addresses_in(index, self.paths)
            begins = index["start"].to_numpy() == 0 if "start" in index.schema.names else np.ones(len(index), bool)
            uses, tokens = begins * (NEVER_AGAIN if is_validation else 1), index["length"].to_numpy()
            found.append(np.stack([addresses, uses, tokens, self.usage.buckets(sources, addresses)]))
        *columns, buckets = np.concatenate(found, axis=1)
        return pa.table(list(map(integers, columns)), ["address", "uses", "tokens"]), buckets

    def count(self, bucket: int) -> SourceUse:
        def write(writer: CheckedWriter) -> Footer:
            tables = self.exchange.receive(bucket)
            addresses, owners = np.unique(column_of(tables, "address", np.int64), return_inverse=True)
            uses, tokens = (
                np.bincount(owners, column_of(tables, name, np.int64)).astype(np.int64) for name in ("uses", "tokens")
            )
            addresses, uses, tokens = (one[uses > 0] for one in (addresses, uses, tokens))
            writer.write(np.stack([addresses, uses], axis=1))
            trained = uses < NEVER_AGAIN
            distinct, counts = int((tokens // uses)[trained].sum()), np.unique(uses[trained]).tolist()
            use = SourceUse(len(uses), int(tokens[trained].sum()), distinct, counts)
            return {"fence": [*addresses[::FENCE].tolist(), len(uses)], "use": use}

        return SourceUse(*stored(self.usage.location(bucket), write)["use"])


def count_uses(
    runner: Runner, out: OutputFolder, shards: Sequence[Shard], paths: Paths, has_holdout: bool, folder: Location
) -> tuple[Usage, list[SourceUse]]:
    """Also gives a summary for each source. What a holdout has put in the validation shards is no concern here."""
    batches, rows = list[list[tuple[int, bool]]](), TASK_ROWS
    for number, shard in enumerate(shards):
        if shard.split == "train" or not has_holdout:
            batches, rows = ([*batches, []], 0) if rows >= TASK_ROWS else (batches, rows)
            batches[-1].append((number, shard.split == "val"))
            rows += shard.index_rows
    documents = [sum(one.sources[name].documents for one in shards if name in one.sources) for name in paths]
    files = [max(1, len(own)) for own in paths.values()]
    sizes = [
        max(1, min(count, count * TASK_ROWS // max(1, used))) for count, used in zip(files, documents, strict=True)
    ]
    firsts = starts_of([-(-count // size) for count, size in zip(files, sizes, strict=True)]).tolist()
    key = fingerprint("uses", [shard.files[-1].sha256 for shard in shards], sizes, firsts)
    usage, exchange = Usage(folder, key, sizes, firsts), Exchange.of(folder, key, len(batches), firsts[-1])
    counter = _Counter(out, paths, batches, usage, exchange)
    load = Load(remote=out.location.remote or folder.remote, light=len(batches) == 1)
    exchange.run(runner, counter.send, load)
    found, summaries = runner.results(counter.count, range(firsts[-1]), load), []
    for first, stop in itertools.pairwise(firsts):
        used, tokens, distinct, counts = zip(*found[first:stop], strict=True)
        summaries.append(SourceUse(sum(used), sum(tokens), sum(distinct), sorted(set(itertools.chain(*counts)))))
    return usage, summaries
