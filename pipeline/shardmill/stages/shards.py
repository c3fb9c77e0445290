"""The driver's side of writing: keeps the shards that are sound, and encodes again what the others need."""

import json
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.engines import Load
from shardmill.errors import DamagedFile, ShardmillError
from shardmill.manifest import file_problem
from shardmill.stages.catalog import sound
from shardmill.stages.context import MAX_ROUNDS, Context
from shardmill.stages.encode import EncodeTask, Encoding
from shardmill.stages.layout import Layout
from shardmill.stages.parts import Part
from shardmill.stages.write import Origin, ShardTask, Write
from shardmill.storage import Location

Entries = dict[int, dict[str, Any]]  # a shard's number -> its entry in the manifest


@dataclass(frozen=True)
class CheckReceipt:
    out: Location

    def __call__(self, receipt: Location) -> dict[str, Any] | None:
        with suppress(ValueError, KeyError, TypeError):  # a receipt may be damaged too
            entry = json.loads(receipt.read())
            return None if any(file_problem(self.out, file) for file in entry["files"]) else entry
        return None


class Writing:
    def __init__(self, context: Context, layout: Layout, encoding: Encoding, job: str) -> None:
        config, output = context.config, context.config.output
        self.context, self.layout, self.encoding = context, layout, encoding
        self.work = Write(
            out=context.out,
            receipts=context.work / f"receipts-{job}",
            name=config.name,
            format=output.format,
            dtype=output.dtype,
            validation_shards=output.validation_shards,
            seed=config.seed if output.shuffle else None,
            sources=[source.name for source in config.sources],
        )
        shard = layout.facts["shard_tokens"] * np.dtype(output.dtype).itemsize
        self.load = Load(remote=context.out.remote or context.work.remote, memory=(512 << 20) + shard)

    def finished(self) -> Entries:
        """The shards of an earlier run whose files still have the hashes on their receipts."""
        receipts = [entry.location for entry in self.work.receipts.walk(1) if entry.location.name.endswith(".json")]
        entries = self.context.results(CheckReceipt(self.context.out), receipts, self.load)
        return {
            int(receipt.name.partition(".")[0]): entry
            for receipt, entry in zip(receipts, entries, strict=True)
            if entry
        }

    def _provide(self, numbers: Iterable[int], parts: dict[int, Part]) -> None:
        uses = self.layout.uses
        if len(parts) == len(uses):
            return
        needed = sorted({use for number in numbers for use in self.layout.shard(number)[0][:, 0].tolist()} - set(parts))
        if not needed:
            return
        with self.context.meter("encode") as meter:
            made = self.encoding.run([EncodeTask(uses[at].unit, uses[at].tokens) for at in needed], meter)
        for at, part in zip(needed, map(sound, made), strict=True):
            if (part.documents, part.tokens) != (uses[at].documents, uses[at].tokens):
                raise ShardmillError(
                    f"{uses[at].unit} no longer gives the tokens that it gave. Start anew with --overwrite."
                )
            parts[at] = part

    def _task(self, number: int, parts: dict[int, Part]) -> ShardTask:
        fragments, skip = self.layout.shard(number)
        origins = {}
        for at in dict.fromkeys(fragments[:, 0].tolist()):
            source, unit, _, _ = self.layout.uses[at]
            stored = self.context.config.sources[source].dataset is not None  # its folder is no lasting address
            files = tuple(file.location.name if stored else file.location.url for file in unit.files)
            origins[at] = Origin(parts[at], source, files, unit.first_row or 0)
        shard_tokens = self.layout.facts["shard_tokens"]
        remaining = self.layout.facts["tokens"] - number * shard_tokens
        return ShardTask(number, fragments, origins, skip, min(shard_tokens, remaining), remaining)

    def _write(self, numbers: Sequence[int], parts: dict[int, Part], entries: Entries) -> set[str]:
        """Returns the parts that turned out to be damaged."""
        damaged, tasks = set(), (self._task(number, parts) for number in numbers)
        with (
            self.context.meter("write", len(numbers)) as meter,
            closing(self.context.outcomes(self.work, tasks, len(numbers), self.load)) as outcomes,
        ):
            meter.note = f"{len(numbers):,} shards" + (f" written, {len(entries):,} kept" if entries else "")
            for at, entry in outcomes:
                if isinstance(entry, DamagedFile):
                    damaged.add(entry.url)
                    continue
                entries[numbers[at]] = sound(entry)
                meter.advance(1, entry["files"][0]["size"], entry["tokens"])
        return damaged

    def complete(self, entries: Entries, parts: dict[int, Part]) -> list[dict[str, Any]]:
        """Writes every shard that `entries` lacks. `parts` holds those already known to be sound."""
        damaged: set[str] = set()
        for _ in range(MAX_ROUNDS):
            if numbers := [number for number in range(self.layout.shards) if number not in entries]:
                self._provide(numbers, parts)
                damaged = self._write(numbers, parts, entries)
            if len(entries) >= self.layout.shards:
                return [entries[number] for number in range(self.layout.shards)]
            parts = {at: part for at, part in parts.items() if part.location.url not in damaged}
        raise ShardmillError(f"{min(damaged)} was damaged each time it was written. Check the work folder's storage.")
