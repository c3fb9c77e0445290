"""The layout: which documents of which units fill which shard. It is stored, so that any shard can be made again."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardmill.engines import Load
from shardmill.errors import ShardmillError
from shardmill.sources.streams import lines_starting
from shardmill.sources.units import Tally, Unit
from shardmill.stages.context import Context
from shardmill.stages.order import SLICE, SLICES_PER_SHARD, Share, Slices, order_slices, total
from shardmill.stages.parts import TOKEN_END, Part
from shardmill.stages.select import Selection, Supply
from shardmill.storage import Entry, Location
from shardmill.storage.checked import read_arrays, write_arrays
from shardmill.texts import starts_of

if TYPE_CHECKING:
    from shardmill.sources.inputs import Input

FORMAT_VERSION = 1
DEFAULT_SHARD_TOKENS = 100_000_000
MAX_SHARDS = 1_000_000
COUNTED_BYTES = 256 << 20
UNIT_FIELDS = ("size", "start", "stop", "first_row", "rows", "max_documents")


class Use(NamedTuple):
    """The first documents of a unit."""

    source: int
    unit: Unit
    documents: int
    tokens: int


@dataclass
class Layout:
    uses: list[Use]
    slices: Slices
    facts: dict[str, Any]  # shard_tokens, tokens, dropped_tokens, and the counts of each source

    @property
    def shards(self) -> int:
        return -(-self.facts["tokens"] // self.facts["shard_tokens"])

    @cached_property
    def _slice_starts(self) -> NDArray[np.int64]:
        return starts_of(self.slices["tokens"])

    @cached_property
    def _use_starts(self) -> NDArray[np.int64]:
        return starts_of([use.documents for use in self.uses])

    def shard(self, number: int) -> tuple[NDArray[np.int64], int]:
        """Rows of (use, first document, documents) that cover a shard, and how many of their tokens come before it."""
        start = number * self.facts["shard_tokens"]
        stop = min(start + self.facts["shard_tokens"], self.facts["tokens"])
        first, last = np.searchsorted(self._slice_starts, [start, stop - 1], "right") - 1
        slices = self.slices[first : last + 1]
        starts, stops = slices["first"], slices["first"] + slices["documents"]
        apart = starts[1:] != stops[:-1]
        return fragments(self._use_starts, starts[np.append(True, apart)], stops[np.append(apart, True)]), start - int(
            self._slice_starts[first]
        )

    def save(self, location: Location, job: str) -> None:
        formats = sorted({use.unit.format for use in self.uses})
        rows = [
            [source, documents, tokens, formats.index(unit.format), unit.file_number, len(unit.files)]
            + [-1 if (value := getattr(unit, name)) is None else value for name in UNIT_FIELDS]
            for source, unit, documents, tokens in self.uses
        ]
        facts = self.facts | {"format_version": FORMAT_VERSION, "job": job, "formats": formats}
        write_arrays(location, facts, {"uses": np.array(rows, "<i8"), "slices": self.slices.view(np.uint8)})

    @classmethod
    def load(cls, location: Location, job: str, inputs: Sequence["Input"]) -> Self | None:
        """None if it is absent, damaged or another job's. It can always be computed again."""
        try:
            facts, arrays = read_arrays(location)
        except ShardmillError:
            return None
        if (facts.pop("format_version"), facts.pop("job")) != (FORMAT_VERSION, job):
            return None
        formats, uses = facts.pop("formats"), []
        for source, documents, tokens, kind, file_number, files, *values in arrays["uses"].tolist():
            numbers: dict[str, Any] = {
                name: None if value < 0 else value for name, value in zip(UNIT_FIELDS, values, strict=True)
            }
            entries = tuple(inputs[source].files[file_number : file_number + files])
            uses.append(
                Use(
                    source,
                    Unit(inputs[source].reading, formats[kind], entries, file_number, **numbers),
                    documents,
                    tokens,
                )
            )
        return cls(uses, arrays["slices"].view(SLICE), facts)


def fragments(use_starts: NDArray[np.int64], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> NDArray[np.int64]:
    """Divides ranges of documents where they pass from one use to the next."""
    firsts = np.searchsorted(use_starts, starts, "right") - 1
    counts = np.searchsorted(use_starts, stops) - firsts
    ranges = np.repeat(np.arange(len(starts)), counts)
    uses = firsts[ranges] + np.arange(len(ranges)) - starts_of(counts)[ranges]
    low, high = np.maximum(starts[ranges], use_starts[uses]), np.minimum(stops[ranges], use_starts[uses + 1])
    return np.stack([uses, low - use_starts[uses], high - low], axis=1)


class SliceTask(NamedTuple):
    part: Part
    before: int  # tokens of its source
    step: int

    def __str__(self) -> str:
        return self.part.location.url


def find_slice_ends(task: SliceTask) -> NDArray[np.int64]:
    """A slice ends with each document that reaches a multiple of `step`. Gives rows of (documents, tokens) so far."""
    found = [np.zeros((0, 2), np.int64)]
    for first, bounds in task.part.token_bounds():
        ends = np.flatnonzero(np.diff((bounds + task.before) // task.step)) + 1
        found.append(np.stack([first + ends, bounds[ends]], axis=1))
    return np.concatenate(found)


def _slices(parts: Sequence[Part], ends: Iterator[NDArray[np.int64]], first: int) -> Slices:
    rows, so_far = [np.zeros((1, 2), np.int64)], np.zeros(2, np.int64)
    for part in parts:
        rows.append(next(ends) + so_far)
        so_far += (part.documents, part.tokens)
    bounds = np.concatenate([*rows, [so_far]])
    bounds = bounds[:-1] if bounds[-1, 0] == bounds[-2, 0] else bounds
    slices = np.empty(len(bounds) - 1, SLICE)
    slices["first"], slices["documents"], slices["tokens"] = first + bounds[:-1, 0], *np.diff(bounds, axis=0).T
    return slices


def _count_lines(task: tuple[Entry, int, int]) -> int:
    return lines_starting(*task)


def _with_first_rows(context: Context, supply: Supply) -> Supply:
    """Numbers the lines of files that were cut by bytes. Stretches that were not encoded have to be counted."""
    tasks: list[tuple[Entry, int, int]] = []
    sums = []  # for each unit: the lines known before it, and the range of tasks that count the rest
    for _, pairs in itertools.groupby(supply, lambda pair: pair[0].file_number):
        at, known, first_task = 0, 0, len(tasks)
        for unit, part in pairs:
            if unit.first_row is None:
                tasks += [
                    (unit.file, start, min(start + COUNTED_BYTES, unit.start))
                    for start in range(at, unit.start, COUNTED_BYTES)
                ]
            sums.append((known, first_task, len(tasks)))
            at, known = (unit.stop or 0, known + part.tally.next_number) if part.whole else (unit.start, known)
    counted = starts_of(context.results(_count_lines, tasks, Load(light=len(tasks) < 8)))
    return [
        (replace(unit, first_row=known + int(counted[last] - counted[first])) if unit.first_row is None else unit, part)
        for (unit, part), (known, first, last) in zip(supply, sums, strict=True)
    ]


def auto_shard_tokens(tokens: int) -> int:
    """100M, or the largest power of ten that gives at least ten shards."""
    size = DEFAULT_SHARD_TOKENS
    while size > 1 and tokens <= 9 * size:
        size //= 10
    return size


def _check_size(tokens: int, shard_tokens: int) -> None:
    if tokens > MAX_SHARDS * shard_tokens:
        raise ShardmillError(
            f"{tokens:,} tokens in shards of {shard_tokens:,} make over {MAX_SHARDS:,} shards. Raise "
            "output.shard_tokens."
        )


def lay_out(context: Context, selection: Selection) -> tuple[Layout, dict[int, Part]]:
    """Also returns the part of each use."""
    config, output = context.config, context.config.output
    shard_tokens = output.shard_tokens or auto_shard_tokens(sum(selection.targets))
    _check_size(sum(selection.targets), shard_tokens)
    supplies = [
        [pair for pair in _with_first_rows(context, supply) if pair[1].documents] for supply in selection.supplies
    ]
    uses = [Use(at, unit, part.documents, part.tokens) for at, supply in enumerate(supplies) for unit, part in supply]
    parts = [part for supply in supplies for _, part in supply]
    use_starts = starts_of([part.documents for part in parts])

    step = max(1, shard_tokens // SLICES_PER_SHARD)
    tasks = [
        SliceTask(part, int(before), step)
        for supply in supplies
        for (_, part), before in zip(supply, starts_of([part.tokens for _, part in supply]), strict=False)
    ]
    ends = iter(context.results(find_slice_ends, tasks, Load(remote=context.work.remote, light=True, memory=256 << 20)))
    shares, first = [], 0
    for source, supply, target in zip(config.sources, supplies, selection.targets, strict=True):
        shares.append(Share(source.name, _slices([part for _, part in supply], ends, first), target, source.max_epochs))
        first += total(shares[-1].slices, "documents")
    del ends

    def lengths(first: int, count: int) -> NDArray[np.int64]:
        found = fragments(use_starts, np.array([first]), np.array([first + count])).tolist()
        return np.concatenate([np.diff(parts[use].table(at, documents)[:, TOKEN_END]) for use, at, documents in found])

    edge = output.validation_shards * shard_tokens
    stream = order_slices(
        shares, lengths, shuffle=output.shuffle, seed=config.seed, edge=edge, exact=bool(output.total_tokens)
    )
    dropped = stream.tokens % shard_tokens if output.drop_last else 0
    if dropped == stream.tokens:
        raise ShardmillError(
            f"The mixture's {stream.tokens:,} tokens leave no shard to write. Lower output.shard_tokens, turn "
            "drop_last off, or give the sources more text."
        )
    sources = []
    for share, supply, documents in zip(shares, selection.supplies, stream.documents, strict=True):
        tally = Tally.sum(part.tally for _, part in supply)
        sources.append({"tally": tally.to_json(), "documents": documents, "target": share.target})
    facts = {
        "shard_tokens": shard_tokens,
        "tokens": stream.tokens - dropped,
        "dropped_tokens": dropped,
        "sources": sources,
    }
    return Layout(uses, stream.slices, facts), dict(enumerate(parts))
