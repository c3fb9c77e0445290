"""Cuts a stream of slices into runs of shards, as soon as their content is certain."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.mixture.slices import NO_SLICES, Slices, ends, joined, total

RUN_SHARDS, RUN_TOKENS = 8, 1 << 23  # the most in a run of several shards


class ShardPlan(NamedTuple):
    number: int
    split: str
    skip: int  # tokens of its run's slices, or of their rows, that belong to earlier shards
    tokens: int
    remaining: int  # tokens from this shard's start to the end of its section; or at least past its run's slices


class RunPlan(NamedTuple):
    """Shards that follow each other, and are written by one task."""

    shards: list[ShardPlan]
    slices: Slices
    finished: int  # how many of the slices no later run needs
    groups: list[tuple[int, int]]  # if it is packed: a number for each one's seed, and its documents


class End(NamedTuple):
    """How a section ends."""

    most: int | None = None  # tokens. The last slice may reach past them
    drop_last: bool = False
    may_be_empty: bool = False
    keeps_one: bool = False  # an only shard, even if it is short


class Section:
    """Shards of which only the last may be short. If it is packed, a group's first slice has the tokens of its rows."""

    def __init__(self, first_shard: int, shard_tokens: int, validation_shards: int, pack: bool, end: End) -> None:
        self._first_shard, self._size, self._validation = first_shard, shard_tokens, validation_shards
        self._pack, self._end = pack, end
        self._run_tokens = shard_tokens * max(1, min(RUN_SHARDS, RUN_TOKENS // shard_tokens))
        self._slices, self._opening = NO_SLICES, 0  # and where they start in the section
        self.tokens = self.dropped = 0  # in its shards so far, and after them

    @property
    def next_shard(self) -> int:
        return self._first_shard - (-self.tokens // self._size)

    def runs(self, stream: Iterable[Slices]) -> Iterator[RunPlan]:
        tokens, (most, drop_last, may_be_empty, keeps_one) = 0, self._end
        for slices in stream:
            self._slices, tokens = joined([self._slices, slices]), tokens + total(slices)
            tokens = min(tokens, most or tokens)
            yield from self._runs(tokens - tokens % self._size * drop_last, is_whole=False)
        if drop_last and not (keeps_one and tokens < self._size):
            self.dropped = tokens % self._size
        if tokens == self.dropped and not may_be_empty:
            raise ShardmillError(
                f"The mixture's {tokens:,} tokens leave no shard to write. Lower output.shard_tokens, turn "
                "drop_last off, or give the sources more text."
            )
        yield from self._runs(tokens - self.dropped, is_whole=True)

    def _runs(self, kept: int, is_whole: bool) -> list[RunPlan]:
        """Of the first `kept` tokens, which are sure to be written."""
        runs, stops, first = [], ends(self._slices) + self._opening, 0
        while (stop := min(kept, self.tokens + self._run_tokens)) > self.tokens:
            reach = int(stops[np.searchsorted(stops, stop)])
            if not is_whole and (reach >= kept or stop - self.tokens < self._run_tokens):
                break
            after, finished = np.searchsorted(stops, [reach, stop], "right").tolist()
            shards = [
                ShardPlan(
                    number=self._first_shard + place // self._size,
                    split="val" if place // self._size < self._validation else "train",
                    skip=place - self._opening,
                    tokens=min(self._size, stop - place),
                    remaining=min(kept, reach + 1) - place,
                )
                for place in range(self.tokens, stop, self._size)
            ]
            slices = self._slices[first:after]
            runs.append(RunPlan(shards, slices, finished - first, self._groups(slices) if self._pack else []))
            self.tokens = stop
            self._opening = int(stops[finished - 1]) if finished > first else self._opening
            first = finished
        self._slices = self._slices[first:]
        return runs

    def _groups(self, slices: Slices) -> list[tuple[int, int]]:
        heads = np.flatnonzero(slices["tokens"])
        places = self._opening + ends(slices)[heads] + (self._first_shard << 40)
        return list(zip(places.tolist(), np.add.reduceat(slices["documents"], heads).tolist(), strict=True))
