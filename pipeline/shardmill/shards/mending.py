"""Writes shards again from their index, encoding only the rows that it names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.mixture.slices import Numbers
from shardmill.output.folder import OutputFolder
from shardmill.output.index import Paths, addresses_in, read_index
from shardmill.output.manifest import Shard
from shardmill.parts.batches import Batch
from shardmill.parts.encoding import UnitEncoder
from shardmill.shards.arrangement import Arrangement
from shardmill.shards.writing import ShardWriter
from shardmill.sources.rereading import rows_of
from shardmill.sources.units import ROW_BITS, Unit
from shardmill.storage.parcels import by_destination


class MendTask(NamedTuple):
    number: int
    shard: Shard
    stem: str
    carried_from: (
        tuple[int, int] | None
    )  # the last shard before it in which a document begins, and how far back it starts

    def __str__(self) -> str:
        return f"shard {self.number}"


def input_changed(what: object) -> ShardmillError:
    return ShardmillError(
        f"{what} no longer gives the tokens that it gave, so the output cannot be mended. Restore the input and the "
        "packages that the job ran with, or restore the damaged files from a copy."
    )


@dataclass(frozen=True)
class Mender:
    out: OutputFolder
    writer: ShardWriter
    encoder: UnitEncoder
    paths: Paths
    files: Sequence[Sequence[Unit]]  # by source: a unit for each

    def _of_file(self, source: int, file: int, rows: Numbers) -> Batch:
        """In the rows' order."""
        found = list[Batch]()
        for unit, batch in rows_of(self.files[source][file], np.unique(rows)):
            found.append(self.encoder.encode(batch, unit, check=not found).batch(self.encoder.dtype).compact())
            found[-1].table["address"] += unit.first_row or 0
        if sum(len(one.table) for one in found) != len(np.unique(rows)):
            raise input_changed(self.files[source][file].file.location)
        documents = Batch.of_all(found)
        documents = documents.take(np.searchsorted(documents.table["address"], rows))
        documents.table["address"] += file << ROW_BITS
        documents.table["owner"] = source
        return documents

    def _documents(self, sources: Numbers, addresses: Numbers) -> Batch:
        by_file = list(by_destination(sources << ROW_BITS | addresses >> ROW_BITS))
        found = [self._of_file(*divmod(name, 1 << ROW_BITS), addresses[own] % (1 << ROW_BITS)) for name, own in by_file]
        return Batch.of_all(found).take(np.argsort(np.concatenate([own for _, own in by_file])))

    def _pieces(self, task: MendTask) -> Numbers:
        """Rows of each one's source, address, start in its document, length and offset."""
        index = read_index(self.out, task.number)
        offsets = index["offset"].to_numpy()
        skips = index["start"].to_numpy() if self.writer.pack else np.zeros(len(index), np.int64)
        pieces = np.stack([*addresses_in(index, self.paths), skips, index["length"].to_numpy(), offsets])
        if not task.carried_from or (len(index) and offsets[0] == 0):
            return pieces
        earlier, distance = task.carried_from
        last = (index := read_index(self.out, earlier)).slice(len(index) - 1)
        skip = distance - last["offset"][0].as_py()
        carried = np.stack([*addresses_in(last, self.paths), [skip], last["length"].to_numpy() - skip, [0]])
        return np.concatenate([carried, pieces], axis=1)

    def __call__(self, tasks: Sequence[MendTask]) -> list[Shard]:
        pieces = [self._pieces(task) for task in tasks]
        everything, first, written = self._documents(*np.concatenate(pieces, axis=1)[:2]), 0, []
        for (number, shard, stem, _), (_, _, skips, lengths, places) in zip(tasks, pieces, strict=True):
            documents = everything.take(slice(first, first := first + len(skips)))
            if (skips + lengths > documents.table["tokens"]).any():
                raise input_changed(f"The input of shard {number}")
            sizes = np.minimum(lengths, shard.tokens - places)
            ending = int(lengths[-1] - sizes[-1]), shard.ends_with_cut
            arrangement = Arrangement(number, shard.split, shard.tokens, documents, skips, sizes, places, *ending)
            written.append(self.writer.write(arrangement, stem, bool(shard.mask), shard.phase))
        return written
