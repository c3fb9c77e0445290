"""Gives row numbers to units that were cut by bytes. The lines that no task has read have to be counted."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from shardmill.engines import Load
from shardmill.sources.streams import lines_starting
from shardmill.sources.units import Tally, Unit
from shardmill.stages.runner import Runner
from shardmill.storage import Entry

COUNTED_BYTES = 32 << 20


class LineCount(NamedTuple):
    file: Entry
    start: int
    stop: int

    def __str__(self) -> str:
        return self.file.location.url


def count_lines(task: LineCount) -> int:
    return lines_starting(*task)


def _unknown_edges(unit: Unit) -> list[int]:
    if unit.format not in ("jsonl", "text") or unit.stop is None:
        return []
    edges = [unit.start] if unit.first_row is None else []
    return [*edges, unit.stop] if unit.stop_row is None and unit.stop < unit.file.size else edges


class Numbering:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        # For each file: where a range whose lines are known starts, and then its end and its lines.
        self._ranges: dict[Entry, dict[int, tuple[int, int]]] = defaultdict(dict)
        self._before: dict[Entry, dict[int, int]] = defaultdict(lambda: {0: 0})  # the lines before an offset

    def learn(self, unit: Unit, tally: Tally) -> None:
        """From a unit that was read, so that its lines need not be counted again."""
        if _unknown_edges(unit) and unit.stop and unit.max_documents is None and unit.window_rows is None:
            self._ranges[unit.file][unit.start] = (unit.stop, tally.next_number)

    def _steps(self, file: Entry, wanted: set[int]) -> list[LineCount]:
        """Ranges, in order, that lead from known offsets to the wanted ones."""
        known, steps = sorted(self._before[file]), list[LineCount]()
        for offset in sorted(wanted):
            start = max(known[bisect.bisect_right(known, offset) - 1], steps[-1].stop if steps else 0)
            edges = [start, offset] if self._is_known(LineCount(file, start, offset)) else None
            edges = edges or [*range(start, offset, COUNTED_BYTES), offset]
            steps += [LineCount(file, *pair) for pair in itertools.pairwise(edges)]
        return steps

    def _is_known(self, step: LineCount) -> bool:
        return self._ranges[step.file].get(step.start, (None,))[0] == step.stop

    def number(self, units: Sequence[Unit]) -> list[Unit]:
        wanted: dict[Entry, set[int]] = defaultdict(set)
        for unit in units:
            for edge in _unknown_edges(unit):
                wanted[unit.file].add(edge)
        steps = [step for file, offsets in wanted.items() for step in self._steps(file, offsets)]
        tasks = [step for step in steps if not self._is_known(step)]
        load = Load(remote=any(task.file.location.remote for task in tasks), light=len(tasks) < 64)
        counted = dict(zip(tasks, self._runner.results(count_lines, tasks, load), strict=True))
        for step in steps:
            lines = counted[step] if step in counted else self._ranges[step.file][step.start][1]
            self._before[step.file][step.stop] = self._before[step.file][step.start] + lines
        return [self._numbered(unit) if _unknown_edges(unit) else unit for unit in units]

    def _numbered(self, unit: Unit) -> Unit:
        before = self._before[unit.file]
        stop_row = None if unit.stop is None or unit.stop >= unit.file.size else before[unit.stop]
        return replace(unit, first_row=before[unit.start], stop_row=stop_row)
