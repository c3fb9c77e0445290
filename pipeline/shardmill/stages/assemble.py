"""Writes one shard, with its index and the files that its format has beside it."""

import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.output.files import File
from shardmill.output.folder import Naming, index_path
from shardmill.output.formats import FORMATS, Contents
from shardmill.output.index import index_chunks
from shardmill.output.manifest import Shard
from shardmill.output.rows import group_tokens, rows_chunks
from shardmill.records import to_json
from shardmill.stages.arrangement import Rows, Stream
from shardmill.stages.fragments import ShardTask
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

    def __call__(self, task: ShardTask) -> Shard:
        """Returns the shard's entry in the manifest, and leaves a copy as a receipt for a resumed run."""
        kind, plan = FORMATS[self.naming.format], task.plan
        shard = Rows(task, self.seed, self.sources, self.pad) if plan.pack else Stream(task, self.seed, self.sources)
        stem, dtype = self.naming.stem(task.number, plan.split), np.dtype(self.dtype).newbyteorder("<")
        contents = Contents(shard.bounds, dtype.itemsize, lambda: shard.index_tables(0), self.tokenizer)
        others = [File.write(self.out, stem + suffix, make(contents)) for suffix, make in kind.sidecars.items()]
        rows = index_chunks(shard.index_tables(shard.carried), is_packed=bool(plan.pack))
        index, tokens, counts = File.write(self.out, index_path(task.number), rows), shard.read(), list[int]()
        chunks: Iterable[Any] = itertools.chain([kind.header(plan.tokens, dtype.itemsize)], shard.chunks(tokens, dtype))
        if self.has_masks:
            mask = shard.split_off_mask(tokens)
            others.append(File.write(self.out, stem + kind.mask_suffix, _counted(shard.chunks(mask, np.uint8), counts)))
        if self.naming.format == "parquet":
            size = group_tokens(plan.pack or 1)
            pairs = zip(shard.chunks(tokens, np.uint32, size), shard.chunks(mask, np.uint8, size), strict=True)
            chunks = rows_chunks(pairs, shard.placed, plan.pack or 1)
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
            pieces=len(shard.bounds) - 1 if plan.pack else None,
        )
        (self.receipts / f"{task.number}.json").write(json.dumps(to_json(entry)).encode())
        return entry
