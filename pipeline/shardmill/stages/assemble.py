"""Writes shards, each with its index and the files that its format has beside it."""

import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.output.files import File
from shardmill.output.folder import Naming, index_path
from shardmill.output.formats import FORMATS, Contents
from shardmill.output.index import index_chunks
from shardmill.output.manifest import EDITION, Shard
from shardmill.output.rows import group_tokens, rows_chunks
from shardmill.records import to_json
from shardmill.stages.arrangement import Arrangement, arrange
from shardmill.stages.fragments import Describe, Fragments, ShardTask
from shardmill.stages.layout import ShardPlan
from shardmill.storage import Location

PROCESS_BYTES = 400 << 20
BYTES_PER_DOCUMENT = 48  # at the peak


def memory_to_write(token_bytes: int, documents: int, id_bytes: float) -> int:
    """The tokens, as parts hold them, and the ids are not in memory together."""
    return PROCESS_BYTES + BYTES_PER_DOCUMENT * documents + int(max(token_bytes, id_bytes))


def _counted(masks: Iterable[Any], counts: list[int]) -> Iterable[Any]:
    for mask in masks:
        counts.append(int(np.count_nonzero(mask)))
        yield mask


@dataclass(frozen=True)
class ShardWriter:
    out: Location
    receipts: Location
    naming: Naming
    dtype: str
    seed: int | None  # None for no shuffle
    sources: Sequence[str]
    tokenizer: str | None = None  # its name, for a format that records one
    has_masks: bool = False
    pad: int = 0
    phases: Sequence[str | None] = ()
    edition: int = EDITION

    def __call__(self, task: ShardTask) -> list[Shard]:
        """Returns the shards' entries in the manifest, and leaves copies as receipts for a resumed run."""
        fragments = Fragments(task, self.sources)
        shards, describe = arrange(task.plan, fragments, self.seed, self.pad), fragments.describer()
        indexes = [self._write_indexes(shard, describe, task.plan.pack) for shard in shards]
        del describe  # and the ids with it
        tokens = shards[0].read()
        mask = shards[0].split_off_mask(tokens) if self.has_masks else None
        return [
            self._write_tokens(shard, tokens, mask, files, task.plan.pack)
            for shard, files in zip(shards, indexes, strict=True)
        ]

    def _stem(self, plan: ShardPlan) -> str:
        is_apart = self.edition > 1 and plan.phase in self.phases
        return self.naming.stem(plan.number, plan.split, self.phases.index(plan.phase) if is_apart else 0)

    def _write_indexes(self, shard: Arrangement, describe: Describe, pack: int | None) -> list[File]:
        """The format's own files, and then our index."""
        stem, width = self._stem(shard.plan), np.dtype(self.dtype).itemsize
        contents = Contents(shard.bounds, width, lambda: shard.index_tables(describe, 0), self.tokenizer)
        sidecars = FORMATS[self.naming.format].sidecars
        files = [File.write(self.out, stem + suffix, make(contents)) for suffix, make in sidecars.items()]
        rows = index_chunks(shard.index_tables(describe, shard.carried), is_packed=bool(pack))
        return [*files, File.write(self.out, index_path(shard.plan.number), rows)]

    def _write_tokens(
        self, shard: Arrangement, tokens: NDArray[Any], mask: NDArray[Any] | None, indexes: list[File], pack: int | None
    ) -> Shard:
        kind, plan, (*others, index), counts = FORMATS[self.naming.format], shard.plan, indexes, list[int]()
        stem, dtype = self._stem(plan), np.dtype(self.dtype).newbyteorder("<")
        chunks: Iterable[Any] = itertools.chain([kind.header(plan.tokens, dtype.itemsize)], shard.chunks(tokens, dtype))
        if mask is not None:
            others.append(File.write(self.out, stem + kind.mask_suffix, _counted(shard.chunks(mask, np.uint8), counts)))
        if kind.rows_suffix:
            assert mask is not None and pack is not None
            size = group_tokens(pack)
            pairs = zip(shard.chunks(tokens, np.uint32, size), shard.chunks(mask, np.uint8, size), strict=True)
            rows = rows_chunks(pairs, shard.placed, pack, self.naming.format, self.edition)
            if kind.rows_suffix == kind.suffix:
                chunks = rows
            else:
                others.append(File.write(self.out, stem + kind.rows_suffix, rows))
        entry = Shard(
            split=plan.split,
            tokens=plan.tokens,
            documents=sum(amount.documents for amount in shard.amounts.values()),
            ends_with_cut=shard.ends_with_cut,
            sources=shard.amounts,
            phase=plan.phase,
            files=[
                File.write(self.out, stem + kind.suffix, chunks, uncached=True),
                *others,
                index,
            ],  # the tokens appear last
            mask=stem + kind.mask_suffix if self.has_masks else None,
            trained_tokens=sum(counts) if self.has_masks else None,
            pieces=len(shard.bounds) - 1 if pack else None,
        )
        (self.receipts / f"{plan.number}.json").write(json.dumps(to_json(entry)).encode())
        return entry
