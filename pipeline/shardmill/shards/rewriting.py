"""Writes a shard again from its own tokens, so that the writer's gaps take effect."""

from dataclasses import dataclass, replace

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint
from shardmill.loader.shard_files import ShardFiles
from shardmill.output.folder import OutputFolder
from shardmill.output.index import addresses_in, paths_of
from shardmill.output.journal import Journal
from shardmill.output.manifest import Manifest, Shard
from shardmill.parts.batches import DOCUMENT, Batch, address_of
from shardmill.shards.mending import MendTask, arrangement_of, pieces_of
from shardmill.shards.writing import ShardWriter
from shardmill.tokenizer.controls import UNTRAINED


@dataclass(frozen=True)
class Rewriter:
    out: OutputFolder
    manifest: Manifest
    writer: ShardWriter
    journal: Journal

    def key(self, number: int) -> str:
        return fingerprint("rewritten", number, self.writer.gaps and self.writer.gaps[1])

    def check(self, number: int) -> None:
        """Damage must not get a new hash."""
        for file in self.manifest.shards[number].files:
            if problem := file.problem(self.out.location):
                raise ShardmillError(f"{self.out / file.path}: {problem}. Run `shardmill verify`, then the job again.")

    def __call__(self, number: int) -> Shard:
        task, files = MendTask.of(self.manifest, number), ShardFiles(self.out, self.manifest, number)
        old, pieces = task.shard, pieces_of(self.out, task)
        tokens = files.fetch(0, old.tokens).astype(np.uint32)
        if old.mask:
            tokens[~files.mask(0, old.tokens)] |= UNTRAINED
        table = np.zeros(len(pieces), DOCUMENT)
        table["owner"], table["address"] = addresses_in(pieces, paths_of(self.manifest.inputs))
        table["tokens_at"] = address_of(tokens) + tokens.itemsize * pieces["offset"].to_numpy()
        table["tokens"] = pieces["length"].to_numpy()
        arrangement = arrangement_of(task, pieces, Batch(table, tokens.dtype, [tokens]), np.zeros(len(table), np.int64))
        self.journal.announce(self.writer.paths_of(task.stem, number, bool(old.mask)))
        new = self.writer.write(arrangement, task.stem, bool(old.mask), old.phase)
        made = {file.path: file for file in new.files}
        shard = replace(
            old,
            files=[made[file.path] for file in old.files],
            trained_tokens=new.trained_tokens,
            first_sha256=old.first_sha256 or old.tokens_file.sha256,
        )
        self.journal.confirm(self.key(number), [shard])
        return shard
