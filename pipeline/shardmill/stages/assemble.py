"""Writes one shard, with its index and the files that its format has beside it."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.output.files import File
from shardmill.output.folder import Naming, index_path
from shardmill.output.formats import FORMATS, Contents
from shardmill.output.index import index_chunks
from shardmill.output.manifest import Shard
from shardmill.records import to_json
from shardmill.stages.arrangement import Arrangement, ShardTask
from shardmill.storage import Location

PROCESS_BYTES = 400 << 20
BYTES_PER_DOCUMENT = 48  # at the peak


def memory_to_write(token_bytes: int, documents: int, id_bytes: float) -> int:
    """The tokens, as parts hold them, and the ids are not in memory together."""
    return PROCESS_BYTES + BYTES_PER_DOCUMENT * documents + int(max(token_bytes, id_bytes))


@dataclass(frozen=True)
class ShardWriter:
    out: Location
    receipts: Location
    naming: Naming
    dtype: str
    seed: int | None  # None for no shuffle
    sources: Sequence[str]
    tokenizer: str | None = None  # its name, for a format that records one

    def __call__(self, task: ShardTask) -> Shard:
        """Returns the shard's entry in the manifest, and leaves a copy as a receipt for a resumed run."""
        shard, kind, plan = Arrangement(task, self.seed, self.sources), FORMATS[self.naming.format], task.plan
        stem, dtype = self.naming.stem(task.number, plan.split), np.dtype(self.dtype).newbyteorder("<")
        contents = Contents(shard.placed, dtype.itemsize, lambda: shard.index_tables(0), self.tokenizer)
        others = [File.write(self.out, stem + suffix, make(contents)) for suffix, make in kind.sidecars.items()]
        others.append(File.write(self.out, index_path(task.number), index_chunks(shard.index_tables(shard.carried))))
        tokens = itertools.chain([kind.header(plan.tokens, dtype.itemsize)], shard.chunks(dtype))
        entry = Shard(
            split=plan.split,
            tokens=plan.tokens,
            documents=len(shard.order) - shard.carried,
            ends_with_cut=shard.ends_with_cut,
            sources=shard.amounts,
            phase=plan.phase,
            files=[File.write(self.out, stem + kind.suffix, tokens, uncached=True), *others],  # the tokens appear last
        )
        (self.receipts / f"{task.number}.json").write(json.dumps(to_json(entry)).encode())
        return entry
