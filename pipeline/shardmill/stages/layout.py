"""The layout: which documents of which units fill which shard.

Documents are numbered through all uses. A section is a stream of slices of them, cut into shards of its own.
"""

import bisect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.mixture.grid import EVERYTHING, Grid
from shardmill.mixture.order import Slices, total
from shardmill.sources.units import Unit
from shardmill.stages.accounts import Account
from shardmill.stages.part_maker import EncodeTask
from shardmill.stages.reads import Read
from shardmill.texts import starts_of

FIRST_SLICE, FIRST_ROW = range(2)
RUN_SHARDS, RUN_TOKENS = 8, 1 << 23  # the most in a run of several shards


class Use(NamedTuple):
    """Some documents of a unit."""

    source: int
    unit: Unit
    documents: int
    tokens: int
    grid: Grid = EVERYTHING
    is_opening: bool = False  # release 1 took a unit's first documents

    @property
    def task(self) -> EncodeTask:
        return EncodeTask(self.unit, self.grid, self.tokens if self.is_opening else None)


@dataclass
class Section:
    slices: Slices
    tokens: int  # in its shards
    dropped_tokens: int
    validation_shards: int
    targets: list[int]  # by source
    phase: str | None = None
    is_held_out: bool = False
    groups: NDArray[np.int64] | None = None  # if it is packed: each group's first slice and row, and the ends of both

    @cached_property
    def slice_starts(self) -> NDArray[np.int64]:
        return starts_of(self.slices["tokens"])


class ShardPlan(NamedTuple):
    number: int
    split: str
    skip: int  # tokens of its run's fragments, or of their rows, that belong to earlier shards
    tokens: int
    remaining: int  # tokens from this shard's start to the end of its section
    phase: str | None


class RunPlan(NamedTuple):
    """Shards that follow each other, and are made from one reading."""

    shards: list[ShardPlan]
    fragments: NDArray[np.int64]  # rows of (use, first document, documents)
    pack: int | None
    groups: tuple[tuple[int, int], ...]  # if it is packed: each one's first slice, and its documents


@dataclass
class Layout:
    shard_tokens: int
    accounts: list[Account]  # by source
    sections: list[Section] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    pack: int | None = None  # the tokens in a row
    from_release_1: bool = False  # which stored no reads, and did not count dropped documents

    def shards_in(self, section: Section) -> int:
        return -(-section.tokens // self.shard_tokens)

    @property
    def shards(self) -> int:
        return sum(map(self.shards_in, self.sections))

    @property
    def shards_per_run(self) -> int:
        """A packed shard reads whole groups, so small ones would each read the same."""
        return max(1, min(RUN_SHARDS, RUN_TOKENS // self.shard_tokens)) if self.pack else 1

    def validation_sizes(self) -> list[int]:
        """The tokens of each validation shard."""
        return [
            min(self.shard_tokens, section.tokens - number * self.shard_tokens)
            for section in self.sections
            for number in range(min(section.validation_shards, self.shards_in(section)))
        ]

    def most_documents(self) -> int:
        """That one run of shards has to look at."""
        most, run_tokens = 0, self.shard_tokens * self.shards_per_run
        for section in self.sections:
            if section.groups is not None:
                counts = np.add.reduceat(section.slices["documents"], section.groups[:-1, FIRST_SLICE], dtype=np.int64)
                most = max(most, int(counts.max()) * min(len(counts), 2 + run_tokens * len(counts) // section.tokens))
                continue
            edges = np.searchsorted(section.slice_starts, np.arange(0, section.tokens, self.shard_tokens), "right") - 1
            counts = np.add.reduceat(section.slices["documents"], edges, dtype=np.int64)
            most = max(most, int(counts.max()) + int(section.slices["documents"].max()))
        return most

    def use_starts(self) -> NDArray[np.int64]:
        return starts_of([use.documents for use in self.uses])


class ShardPlanner:
    def __init__(self, layout: Layout, use_starts: NDArray[np.int64] | None = None) -> None:
        self._layout = layout
        self._use_starts = layout.use_starts() if use_starts is None else use_starts
        self._first_shards = list(itertools.accumulate(map(layout.shards_in, layout.sections), initial=0))

    def runs(self, numbers: Iterable[int]) -> list[range]:
        """Divides rising shard numbers. No run leaves its section."""
        runs, most, firsts = list[range](), self._layout.shards_per_run, set(self._first_shards)
        for number in numbers:
            goes_on = runs and runs[-1].stop == number and len(runs[-1]) < most and number not in firsts
            runs.append(range(runs.pop().start if goes_on else number, number + 1))
        return runs

    def plan(self, run: range) -> RunPlan:
        at, size = bisect.bisect_right(self._first_shards, run.start) - 1, self._layout.shard_tokens
        section, first_shard = self._layout.sections[at], self._first_shards[at]
        start, stop = (run.start - first_shard) * size, min((run.stop - first_shard) * size, section.tokens)
        if (pack := self._layout.pack) and section.groups is not None:
            low, high = np.searchsorted(section.groups[:, FIRST_ROW], [start // pack, (stop - 1) // pack], "right") - 1
            edges = section.groups[low : high + 2, FIRST_SLICE].tolist()
            slices, opening = section.slices[edges[0] : edges[-1]], int(section.groups[low, FIRST_ROW]) * pack
            groups = tuple(
                (one, total(section.slices[one:after], "documents")) for one, after in itertools.pairwise(edges)
            )
        else:
            first, last = np.searchsorted(section.slice_starts, [start, stop - 1], "right") - 1
            slices, opening, groups = section.slices[first : last + 1], int(section.slice_starts[first]), ()
        shards = [
            ShardPlan(
                number=number,
                split="val" if number - first_shard < section.validation_shards else "train",
                skip=place - opening,
                tokens=min(size, stop - place),
                remaining=section.tokens - place,
                phase=section.phase,
            )
            for number, place in zip(run, range(start, stop, size), strict=True)
        ]
        return RunPlan(shards, fragments_of(slices, self._use_starts), pack, groups)


def fragments_of(slices: Slices, use_starts: NDArray[np.int64]) -> NDArray[np.int64]:
    starts, stops = slices["first"], slices["first"] + slices["documents"]
    apart = starts[1:] != stops[:-1]
    return fragments(use_starts, starts[np.append(True, apart)], stops[np.append(apart, True)])


def fragments(use_starts: NDArray[np.int64], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> NDArray[np.int64]:
    """Divides ranges of documents where they pass from one use to the next. Rows are (use, first, documents)."""
    firsts = np.searchsorted(use_starts, starts, "right") - 1
    counts = np.searchsorted(use_starts, stops) - firsts
    ranges = np.repeat(np.arange(len(starts)), counts)
    uses = firsts[ranges] + np.arange(len(ranges)) - starts_of(counts)[ranges]
    low, high = np.maximum(starts[ranges], use_starts[uses]), np.minimum(stops[ranges], use_starts[uses + 1])
    return np.stack([uses, low - use_starts[uses], high - low], axis=1)
