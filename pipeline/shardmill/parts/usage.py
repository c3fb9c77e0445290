"""How often an output's shards hold each document, from its index, so that an append can go on from there."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.curation.tags import MAX_COPIES
from shardmill.engines import Load
from shardmill.engines.exchange import Addressed, Exchange, Footer, stored
from shardmill.engines.runner import Runner
from shardmill.hashing import fingerprint
from shardmill.output.folder import OutputFolder
from shardmill.output.index import COPY, GROUP, Paths, addresses_in, column_or, read_index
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
    groups: Mapping[str, Sequence[int]] = MappingProxyType({})  # each one's `tokens` and `distinct_tokens`


@functools.lru_cache(64)
def _fence(location: Location) -> Numbers:
    return np.array(read_footer(location)["fence"], np.int64)


@dataclass(frozen=True)
class Usage:
    """A bucket has the documents of some adjoining files of a source, as sorted rows of address, copy and count."""

    folder: Location
    key: str
    files_per_bucket: list[int]  # by source
    first_buckets: list[int]

    def buckets(self, source: Any, addresses: Any) -> Any:
        return np.take(self.first_buckets, source) + (addresses >> ROW_BITS) // np.take(self.files_per_bucket, source)

    def location(self, bucket: int) -> Location:
        return self.folder / f"{fingerprint(self.key, bucket)}.sent"

    def between(self, source: int, first: int, stop: int) -> Numbers:
        found = [np.zeros((0, 3), np.int64)]
        for location in map(self.location, range(self.buckets(source, first), self.buckets(source, stop - 1) + 1)):
            fence = _fence(location)
            start = max(0, int(np.searchsorted(fence[:-1], first)) - 1) * FENCE
            count = min(int(fence[-1]), int(np.searchsorted(fence[:-1], stop)) * FENCE) - start
            found.append(read_array(location, 24 * start, 3 * max(0, count), "<i8").reshape(-1, 3))
        rows = np.concatenate(found)
        return rows[(first <= rows[:, 0]) & (rows[:, 0] < stop)]

    def counts(self, source: int, addresses: Numbers, copies: Numbers | int) -> Numbers:
        """`addresses` do not fall."""
        used, used_copies, counts = self.between(source, int(addresses[0]), int(addresses[-1]) + 1).T
        known, wanted = (
            np.searchsorted(used, own) * MAX_COPIES + copy for own, copy in ((used, used_copies), (addresses, copies))
        )
        places = np.searchsorted(known, wanted)
        is_used = (np.append(known, -1)[places] == wanted) & (np.append(used, -1)[places] == addresses)
        return np.append(counts, 0)[places] * is_used


@dataclass(frozen=True)
class _Counter:
    out: OutputFolder
    paths: Paths
    batches: list[list[tuple[int, bool]]]  # shards, and whether each is for validation
    usage: Usage
    exchange: Exchange
    groups: list[str]  # of all sources

    def send(self, batch: int) -> Addressed:
        import pyarrow.compute as pc

        found = []
        for shard, is_validation in self.batches[batch]:
            index = read_index(self.out, shard)
            sources, addresses = addresses_in(index, self.paths)
            begins = index["start"].to_numpy() == 0 if "start" in index.schema.names else np.ones(len(index), bool)
            uses, tokens = begins * (NEVER_AGAIN if is_validation else 1), index["length"].to_numpy()
            copies, groups = column_or(index, COPY, 0), pc.index_in(column_or(index, GROUP, ""), pa.array(self.groups))
            numbers = copies.to_numpy(), groups.to_numpy()
            found.append(np.stack([addresses, *numbers, uses, tokens, self.usage.buckets(sources, addresses)]))
        *columns, buckets = np.concatenate(found, axis=1)
        return pa.table(list(map(integers, columns)), ["address", "copy", "group", "uses", "tokens"]), buckets

    def count(self, bucket: int) -> SourceUse:
        def write(writer: CheckedWriter) -> Footer:
            tables = self.exchange.receive(bucket)
            addresses, copies, groups = (column_of(tables, name, np.int64) for name in ("address", "copy", "group"))
            ranks = np.unique(addresses, return_inverse=True)[1]
            _, firsts, owners = np.unique(ranks * MAX_COPIES + copies, return_index=True, return_inverse=True)
            uses, tokens = (
                np.bincount(owners, column_of(tables, name, np.int64)).astype(np.int64) for name in ("uses", "tokens")
            )
            firsts, uses, tokens = (one[uses > 0] for one in (firsts, uses, tokens))
            writer.write(np.stack([addresses[firsts], copies[firsts], uses], axis=1))
            tokens *= (trained := uses < NEVER_AGAIN)
            sums = np.array([np.bincount(groups[firsts], one) for one in (tokens, tokens // uses)], np.int64)
            by_group = {name: own for name, own in zip(self.groups, sums.T.tolist(), strict=False) if name and own[0]}
            documents, counts = int((copies[firsts] == 0).sum()), np.unique(uses[trained]).tolist()
            use = SourceUse(documents, int(sums[0].sum()), int(sums[1].sum()), counts, by_group)
            return {"fence": [*addresses[firsts[::FENCE]].tolist(), len(uses)], "use": use}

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
    groups = sorted({"", *(name for one in shards for amount in one.sources.values() for name in amount.groups)})
    counter = _Counter(out, paths, batches, usage, exchange, groups)
    load = Load(remote=out.location.remote or folder.remote, light=len(batches) == 1)
    exchange.run(runner, counter.send, load)
    found, summaries = runner.results(counter.count, range(firsts[-1]), load), []
    for first, stop in itertools.pairwise(firsts):
        used, tokens, distinct, counts, by_bucket = zip(*found[first:stop], strict=True)
        names = {name for one in by_bucket for name in one}
        by_group = {name: np.sum([one[name] for one in by_bucket if name in one], axis=0).tolist() for name in names}
        counts = tuple(set(itertools.chain(*counts)))
        summaries.append(SourceUse(sum(used), sum(tokens), sum(distinct), sorted(counts), by_group))
    return usage, summaries
