"""Writes shards again from their index, encoding only the rows that it names."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.curation.joining import Joiner
from shardmill.curation.tags import MAX_COPIES
from shardmill.mixture.slices import Numbers
from shardmill.output.curated import columns_of
from shardmill.output.folder import OutputFolder
from shardmill.output.formats import FORMATS
from shardmill.output.index import COPY, FILES, PACKED_SCHEMA, Paths, addresses_in, column_or, read_index
from shardmill.output.manifest import Manifest, Shard
from shardmill.parts.batches import Batch
from shardmill.parts.encoding import UnitEncoder
from shardmill.shards.arrangement import Arrangement
from shardmill.shards.rereading import documents_at, input_changed, joined_at, members_of, start_among
from shardmill.shards.writing import ShardWriter
from shardmill.sources.units import Unit
from shardmill.storage.parcels import by_destination
from shardmill.texts import integers, take


class MendTask(NamedTuple):
    number: int
    shard: Shard
    stem: str
    # The last shard before it in which a document begins, and how far back that shard starts.
    carried_from: tuple[int, int] | None

    @classmethod
    def of(cls, manifest: Manifest, number: int) -> "MendTask":
        shard = manifest.shards[number]
        before = next((at for at in range(number - 1, -1, -1) if manifest.shards[at].documents), None)
        distance = manifest.position(number) - manifest.position(before or 0)
        stem = shard.tokens_file.path.removesuffix(FORMATS[manifest.format].suffix)
        return cls(number, shard, stem, None if before is None or manifest.pack else (before, distance))

    def __str__(self) -> str:
        return f"shard {self.number}"


def pieces_of(out: OutputFolder, task: MendTask) -> Any:
    """The shard's index, with a `start`, and first the rest of a document that began earlier."""
    index = read_index(out, task.number)
    if "start" not in index.schema.names:
        index = index.append_column("start", integers(np.zeros(len(index), np.int64)))
    if not task.carried_from or (len(index) and index["offset"][0].as_py() == 0):
        return index
    earlier, distance = task.carried_from
    last = read_index(out, earlier)
    (row,) = last.slice(len(last) - 1).to_pylist()
    skip = distance - row["offset"]
    row |= {"start": skip, "length": row["length"] - skip, "offset": 0}
    return pa.concat_tables([pa.Table.from_pylist([row], index.schema), index])


def arrangement_of(task: MendTask, pieces: Any, documents: Batch, skips: Numbers) -> Arrangement:
    """`skips` say where each piece starts in the tokens that `documents` have for it."""
    starts, lengths, places = (pieces[name].to_numpy() for name in ("start", "length", "offset"))
    sizes = np.minimum(lengths, task.shard.tokens - places)
    if (skips + sizes > documents.table["tokens"]).any():
        raise input_changed(f"The input of shard {task.number}")
    documents.table["tokens_at"] += (skips - starts) * documents.dtype.itemsize
    labels = {
        name: values for name, values in columns_of(pieces).items() if name == "id" or name not in PACKED_SCHEMA.names
    }
    ending = int(lengths[-1] - sizes[-1]), task.shard.ends_with_cut
    return Arrangement(
        task.number, task.shard.split, task.shard.tokens, documents, starts, sizes, places, *ending, labels
    )


@dataclass(frozen=True)
class Mender:
    out: OutputFolder
    writer: ShardWriter
    encoder: UnitEncoder
    paths: Paths
    files: Sequence[Sequence[Unit]]  # by source: a unit for each
    joiners: Sequence[Joiner | None]

    def _of_source(self, source: int, pieces: Any, addresses: Numbers) -> tuple[Batch, Numbers]:
        """In the pieces' order; and where each starts."""
        copies, skips = column_or(pieces, COPY, 0).to_numpy(), pieces["start"].to_numpy().copy()
        found, batches, order = documents_at(self.files[source], addresses), list[Batch](), []
        if joiner := self.joiners[source]:
            listed, paths = pieces[FILES].to_pylist(), list(self.paths.values())[source]
            members = [members_of(*pair, paths) for pair in zip(addresses.tolist(), listed, strict=True)]
            found = joined_at(self.files[source], joiner, members)
        for unit, batch, wanted, places in found:
            names, own = np.unique(places * MAX_COPIES + copies[wanted] * bool(unit.view.fim), return_inverse=True)
            encoded = self.encoder.encode(batch, unit, not batches, *np.divmod(names, MAX_COPIES))
            batches.append(encoded.batch(self.encoder.dtype).compact().take(own))
            order.append(wanted)
            if encoded.files is not None:
                starts = ([start for _, _, start, _ in json.loads(one)] for one in encoded.files.to_pylist())
                skips = np.array(list(map(start_among, skips, listed, starts)))
        if sum(map(len, order)) != len(addresses):
            raise input_changed(f"Source {list(self.paths)[source]}")
        return Batch.of_all(batches).take(np.argsort(np.concatenate(order))), skips

    def __call__(self, tasks: Sequence[MendTask]) -> list[Shard]:
        by_task = [pieces_of(self.out, task) for task in tasks]
        pieces = pa.concat_tables(by_task, promote_options="default")
        sources, addresses = addresses_in(pieces, self.paths)
        by_source = list(by_destination(sources))
        batches, skips = zip(
            *(self._of_source(at, take(pieces, own), addresses[own]) for at, own in by_source), strict=True
        )
        order = np.argsort(np.concatenate([own for _, own in by_source]))
        documents, first, written = Batch.of_all(batches).take(order), 0, []
        documents.table["owner"], documents.table["address"] = sources, addresses
        for task, own in zip(tasks, by_task, strict=True):
            places = slice(first, first := first + len(own))
            arrangement = arrangement_of(task, own, documents.take(places), np.concatenate(skips)[order[places]])
            written.append(self.writer.write(arrangement, task.stem, bool(task.shard.mask), task.shard.phase))
        return written
