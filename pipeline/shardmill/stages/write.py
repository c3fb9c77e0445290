"""The driver's side of writing: keeps the shards that are whole, and encodes again what the others need."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardmill.engines import Load
from shardmill.errors import DamagedFile, ShardmillError, raise_if_error
from shardmill.output.manifest import Shard
from shardmill.records import from_json
from shardmill.sources.units import ALL_FILES, GROUPED_FILES, ROW_BITS
from shardmill.stages.assemble import ShardWriter, memory_to_write
from shardmill.stages.fragments import Origin, ShardTask
from shardmill.stages.layout import ShardPlanner
from shardmill.stages.packing import MOST_GROUP_TOKENS
from shardmill.stages.provision import Parts
from shardmill.stages.runner import MAX_ROUNDS
from shardmill.storage import Location

if TYPE_CHECKING:
    from shardmill.sources.inputs import Input


@dataclass(frozen=True)
class CheckReceipt:
    out: Location

    def __call__(self, receipt: Location) -> Shard | None:
        try:
            shard = from_json(Shard, json.loads(receipt.read()))
        except ValueError:  # a receipt may be damaged too
            return None
        return None if any(file.problem(self.out) for file in shard.files) else shard


class WriteStage:
    def __init__(self, writer: ShardWriter, parts: Parts, inputs: Sequence["Input"]) -> None:
        self.writer, self.parts, self.inputs = writer, parts, inputs
        self.runner, self.layout = parts.encode.runner, parts.layout
        self._planner = ShardPlanner(self.layout)
        self._remote = writer.out.remote or writer.receipts.remote

    def _memory(self) -> int:
        parts, documents = self.parts.known.values(), self.layout.most_documents()
        tokens = self.layout.shard_tokens * self.layout.shards_per_run + 2 * MOST_GROUP_TOKENS * bool(self.layout.pack)
        token_bytes = tokens * (self.parts.encode.maker.encoder.dtype.itemsize + self.writer.has_masks)
        documents *= 3 if self.layout.pack else 1
        return memory_to_write(token_bytes, documents, documents * max(one.id_bytes / one.documents for one in parts))

    def run(self, kept: Mapping[int, Shard]) -> list[Shard]:
        """Writes every shard but those `kept`, and those that an earlier run left whole."""
        shards = self._with_valid_receipts() | dict(kept)
        damaged: set[str] = set()
        for _ in range(MAX_ROUNDS):
            if runs := self._planner.runs(number for number in range(self.layout.shards) if number not in shards):
                if len(self.parts.known) < len(self.layout.uses):
                    self.parts.provide(use for run in runs for use in self._planner.plan(run).fragments[:, 0].tolist())
                damaged = self._write(runs, shards)
            if not damaged:
                return [shards[number] for number in range(self.layout.shards)]
            self.parts.forget(damaged)
        raise ShardmillError(f"{min(damaged)} was damaged each time it was written. Check the work folder's storage.")

    def _with_valid_receipts(self) -> dict[int, Shard]:
        receipts = [entry.location for entry in self.writer.receipts.walk(1) if entry.location.name.endswith(".json")]
        shards = self.runner.results(CheckReceipt(self.writer.out), receipts, Load(self._remote))
        return {int(one.name.partition(".")[0]): shard for one, shard in zip(receipts, shards, strict=True) if shard}

    def _task(self, run: range) -> ShardTask:
        plan, origins = self._planner.plan(run), {}
        for at in dict.fromkeys(plan.fragments[:, 0].tolist()):
            source, unit = self.layout.uses[at].source, self.layout.uses[at].unit
            files = self.inputs[source].recorded.files[unit.file_number : unit.file_number + len(unit.files)]
            paths, row_bits = (
                tuple(file.path for file in files),
                {GROUPED_FILES: ROW_BITS, ALL_FILES: 0}.get(unit.scope, 62),
            )
            origins[at] = Origin(self.parts.known[at], source, paths, unit.first_row or 0, row_bits)
        return ShardTask(plan, origins)

    def _write(self, runs: Sequence[range], shards: dict[int, Shard]) -> set[str]:
        """Adds to `shards`. Returns the parts that turned out to be damaged."""
        damaged, load = set(), Load(self._remote, memory=self._memory(), waits_for_disk=True)
        count = sum(map(len, runs))
        with (
            self.runner.meter("write", count) as meter,
            closing(self.runner.outcomes(self.writer, map(self._task, runs), len(runs), load)) as outcomes,
        ):
            meter.note = f"{count:,} shards" + (f" written, {len(shards):,} kept" if shards else "")
            for at, outcome in outcomes:
                if isinstance(outcome, DamagedFile):
                    damaged.add(outcome.url)
                    continue
                for number, shard in zip(runs[at], raise_if_error(outcome), strict=True):
                    shards[number] = shard
                    meter.advance(1, shard.tokens_file.size, shard.tokens)
        return damaged
