"""What workers do between text and shards. One kind of worker does it all, so that encoding and writing overlap."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardmill.engines.base import LIGHT_THREADS
from shardmill.mixture.sections import RunPlan
from shardmill.mixture.slices import Slices, documents_in, joined
from shardmill.output.journal import Journal
from shardmill.output.manifest import Shard
from shardmill.parts.batches import DOCUMENT, Batch
from shardmill.parts.store import Part
from shardmill.parts.tasks import EncodeTask, PartMaker
from shardmill.shards.arrangement import arrange
from shardmill.shards.packing import pack
from shardmill.shards.writing import ShardWriter
from shardmill.storage.parcels import by_destination
from shardmill.texts import starts_of


class Origin(NamedTuple):
    """What a part's documents need to be found, and to be named in the index."""

    name: str
    source: int
    firsts: tuple[int, ...]  # the address of each unit's first row


class WriteTask(NamedTuple):
    key: str
    plan: RunPlan
    origins: dict[int, Origin]  # by the slices' `part`
    stems: list[str]
    phase: str | None

    def __str__(self) -> str:
        first, last = self.plan.shards[0].number, self.plan.shards[-1].number
        return f"shard {first}" if first == last else f"shards {first} to {last}"


class RowsTask(NamedTuple):
    """Counts the rows that each group fills."""

    groups: Sequence[Slices]
    parts: dict[int, Part]

    def __str__(self) -> str:
        return "packing"


@dataclass(frozen=True)
class Workshop:
    maker: PartMaker
    writer: ShardWriter
    journal: Journal
    seed: int | None  # None for no shuffle
    has_masks: bool

    def __call__(self, task: EncodeTask | WriteTask | RowsTask) -> Any:
        if isinstance(task, EncodeTask):
            return self.maker(task)
        return self.write(task) if isinstance(task, WriteTask) else self.count_rows(task)

    def _each(self, read: Any, items: Sequence[Any]) -> list[Any]:
        if not self.maker.store.folder.remote:
            return list(map(read, items))
        with ThreadPoolExecutor(LIGHT_THREADS) as pool:
            return list(pool.map(read, items))

    def count_rows(self, task: RowsTask) -> list[int]:
        assert self.writer.pack is not None
        places, numbers = documents_in(slices := joined(task.groups))
        lengths, by_part = np.empty(len(numbers), np.int64), list(by_destination(slices["part"][places]))
        found = self._each(self.maker.store.lengths, [task.parts[part] for part, _ in by_part])
        for (_, own), of_part in zip(by_part, found, strict=True):
            lengths[own] = of_part[numbers[own]]
        edges = starts_of([group["documents"].sum() for group in task.groups])
        return [pack(own, self.writer.pack).row_count for own in np.split(lengths, edges[1:-1])]

    def _documents(self, task: WriteTask) -> Batch:
        slices = task.plan.slices
        starts = starts_of(slices["documents"])
        table = np.empty(starts[-1], DOCUMENT)

        def read(pair: tuple[int, Any]) -> list[Any]:
            origin, own = task.origins[pair[0]], pair[1]
            places, numbers = documents_in(slices[own])
            batch = self.maker.store.documents(origin.name, numbers)
            batch.table["address"] += np.array(origin.firsts)[batch.table["owner"]]
            batch.table["owner"] = origin.source
            table.put((starts[own] - slices["first"][own])[places] + numbers, batch.table)
            return batch.buffers

        held = self._each(read, list(by_destination(slices["part"])))
        documents = Batch(table, self.maker.store.dtype, [buffer for buffers in held for buffer in buffers])
        if self.seed is None:
            places = np.repeat(np.arange(len(slices), dtype=np.uint32), slices["documents"])
            documents.reorder(np.lexsort((table["address"], table["copy"], places)))
        return documents

    def write(self, task: WriteTask) -> list[Shard]:
        writer, shards = self.writer, arrange(task.plan, self._documents(task), self.writer.pack, self.seed)
        pairs = list(zip(shards, task.stems, strict=True))
        self.journal.announce(
            [path for one, stem in pairs for path in writer.paths_of(stem, one.number, self.has_masks)], task.key
        )
        entries = [writer.write(one, stem, self.has_masks, task.phase) for one, stem in pairs]
        self.journal.confirm(task.key, entries)
        return entries
