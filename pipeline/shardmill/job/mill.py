"""Cuts blended streams into sections of shards, and has those written as they become certain."""

import itertools
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128

from shardmill.config.output import Output
from shardmill.engines.dispatcher import Ticket
from shardmill.engines.runner import MAX_ROUNDS
from shardmill.errors import DamagedFile, ShardmillError, raise_if_error
from shardmill.job.feeds import OpenPart, Stock
from shardmill.mixture.blend import Blend
from shardmill.mixture.sections import RUN_TOKENS, End, RunPlan, Section
from shardmill.mixture.sharding import MAX_SHARDS, check_shard_count
from shardmill.mixture.slices import NO_SLICES, Slices, ends, joined, total
from shardmill.output.manifest import Shard
from shardmill.shards.packing import groups_of, in_rows
from shardmill.shards.tasks import RowsTask, WriteTask


class Place(NamedTuple):
    """Of a section."""

    phase: str | None
    stems: Mapping[str, str]  # by split: its shards' paths, up to their numbers


@dataclass
class Mill:
    stock: Stock
    output: Output
    shard_tokens: int
    next_shard: int
    key: str  # of all that decides a shard's files, besides its documents
    kept: Mapping[str, list[Shard]]  # what an earlier run has left whole, by its task's key
    only: Collection[int] | None  # the shards to write, if not all
    shards: dict[int, Shard] = field(default_factory=dict)
    written: int = 0
    dropped_tokens: int = 0
    _failed: deque[tuple[WriteTask, list[OpenPart], DamagedFile]] = field(default_factory=deque)
    _failures: Counter[str] = field(default_factory=Counter)

    def _parts_in(self, slices: Slices) -> dict[int, OpenPart]:
        return {number: self.stock.parts[number] for number in np.unique(slices["part"]).tolist()}

    def _key_of(self, run: RunPlan, parts: Mapping[int, OpenPart], place: Place) -> str:
        """It follows the content, so that a corrected job keeps the shards that are still right."""
        digest, slices = xxh3_128(repr((self.key, run.shards, run.groups, place)).encode()), run.slices.copy()
        slices["part"] = np.searchsorted(list(parts), slices["part"])
        digest.update(slices.tobytes() + b"".join(one.digest for one in parts.values()))
        return digest.hexdigest()

    def _take(self, run: RunPlan, shards: Sequence[Shard]) -> None:
        self.shards |= {plan.number: shard for plan, shard in zip(run.shards, shards, strict=True)}
        self.stock.meter.advance(tokens := sum(shard.tokens for shard in shards), 0, tokens)

    def _on_written(self, parts: list[OpenPart], ticket: Ticket) -> None:
        if isinstance(ticket.outcome, DamagedFile):
            self._failed.append((ticket.task, parts, ticket.outcome))
            return
        self._take(ticket.task.plan, raise_if_error(ticket.outcome))
        self.written += len(ticket.outcome)
        for load in {one.load for one in parts}:
            self.stock.release(load, 1)

    def _start(self, task: WriteTask, parts: list[OpenPart], are_in_doubt: bool = False) -> None:
        self.stock.provide(parts, are_in_doubt)
        self.stock.dispatcher.start(task, partial(self._on_written, parts), is_write=True)

    def _write_failed(self) -> None:
        while self._failed:
            task, parts, damage = self._failed.popleft()
            self._failures[task.key] += 1
            if self._failures[task.key] > MAX_ROUNDS:
                raise ShardmillError(
                    f"{damage.url} was damaged each time it was written. Check the work folder's storage."
                )
            self._start(task, parts, are_in_doubt=True)

    def _write(self, run: RunPlan, place: Place) -> None:
        check_shard_count(self.shard_tokens, self.shard_tokens, run.shards[-1].number)
        parts = self._parts_in(run.slices)
        if (key := self._key_of(run, parts, place)) in self.kept:
            self._take(run, self.kept[key])
        elif self.only is None or any(shard.number in self.only for shard in run.shards):
            for load in {one.load for one in parts.values()}:
                load.claims += 1
            stems = [f"{place.stems[shard.split]}{shard.number:06}" for shard in run.shards]
            origins = {number: one.origin for number, one in parts.items()}
            self._start(WriteTask(key, run, origins, stems, place.phase), list(parts.values()))
        finished = run.slices[: run.finished]
        counts = np.bincount(np.searchsorted(list(parts), finished["part"]), finished["documents"], len(parts))
        for one, count in zip(parts.values(), counts.astype(np.int64).tolist(), strict=True):
            if count:
                self.stock.release(one.load, count)
        self._write_failed()

    def _packed(self, stream: Iterable[Slices]) -> Iterator[Slices]:
        length, dispatcher, counting = self.output.pack or 0, self.stock.dispatcher, deque[Ticket]()

        def first() -> Slices:
            dispatcher.wait(lambda: counting[0].is_done)
            pairs = zip(counting[0].task.groups, raise_if_error(counting.popleft().outcome), strict=True)
            return joined([in_rows(group, rows, length) for group, rows in pairs])

        for groups in groups_of(stream, length):
            parts = {number: one.part for number, one in self._parts_in(joined(groups)).items()}
            counting.append(dispatcher.start(RowsTask(groups, parts)))
            while counting and (counting[0].is_done or len(counting) > dispatcher.crew.capacity):
                yield first()
        while counting:
            yield first()

    def _section(self, stream: Iterable[Slices], place: Place, validation: int, end: End) -> int:
        """Returns the tokens in its shards."""
        section = Section(self.next_shard, self.shard_tokens, validation, bool(self.output.pack), end)
        for run in section.runs(stream):
            self._write(run, place)
        self.next_shard, self.dropped_tokens = section.next_shard, self.dropped_tokens + section.dropped
        return section.tokens

    def _validation_rows(self, head: Slices, room: int) -> tuple[Slices, Slices]:
        """They are packed apart, so that no piece of their documents is trained on. Also gives what did not fit."""
        tokens = room
        while True:
            count = max(1, int(np.searchsorted(ends(head), tokens, "right")))
            rows = joined(list(self._packed([head[:count]])))
            if total(rows) <= room or count == 1:
                return rows, head[count:]
            tokens = total(head[:count]) * room // total(rows)

    def phase(self, blend: Blend, place: Place, validation: int, may_repeat: bool) -> int:
        """`validation` is how many of its first shards are for that. Returns the tokens in all."""
        pack, drop_last, edge = self.output.pack, self.output.drop_last, validation * self.shard_tokens
        total_tokens = None if pack else blend.mixture.tokens  # packing cuts no document to meet a total
        head = blend.head(edge) if edge and (pack or may_repeat) else NO_SLICES
        rest = blend.stream(max(RUN_TOKENS, self.shard_tokens), exact=total_tokens is not None)
        if not pack:
            return self._section(itertools.chain([head], rest), place, validation, End(total_tokens, drop_last))
        rows, head = self._validation_rows(head, edge) if len(head) else (NO_SLICES, head)
        tokens = self._section([rows], place, MAX_SHARDS, End(may_be_empty=True))
        stream = self._packed(itertools.chain([head], rest))
        return tokens + self._section(stream, place, 0, End(None, drop_last, may_be_empty=bool(tokens)))

    def held_out(self, blend: Blend, place: Place) -> int:
        stream = blend.stream(max(RUN_TOKENS, self.shard_tokens), exact=False, may_be_empty=True)
        stream = self._packed(stream) if self.output.pack else stream
        return self._section(
            stream, place, MAX_SHARDS, End(None, self.output.drop_last, may_be_empty=True, keeps_one=True)
        )

    def finish(self) -> None:
        dispatcher, self.stock.dispatcher.look_ahead = self.stock.dispatcher, None
        while self._failed or not dispatcher.is_idle:
            dispatcher.wait(lambda: dispatcher.is_idle or self._failed)
            self._write_failed()
