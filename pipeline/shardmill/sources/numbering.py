"""Gives row numbers to units that were cut by bytes. The lines that no task has read have to be counted."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardmill.engines import Load
from shardmill.engines.runner import Runner, take_until
from shardmill.sources.streams import lines_starting
from shardmill.sources.units import Unit
from shardmill.storage import Entry

COUNTED_BYTES = 32 << 20  # by one task


class LineCount(NamedTuple):
    file: Entry
    start: int
    stop: int

    def __str__(self) -> str:
        return self.file.location.url


def count_lines(steps: Sequence[LineCount]) -> list[int]:
    return [lines_starting(*step) for step in steps]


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
        self._edges: dict[Entry, set[int]] = defaultdict(set)

    def expect(self, units: Iterable[Unit]) -> None:
        """Counting notes its figure at each of their edges, so that no stretch is counted twice."""
        for unit in units:
            for edge in _unknown_edges(unit):
                self._edges[unit.file].add(edge)

    def learn(self, unit: Unit, lines: int) -> None:
        """From a unit that was read, so that its lines need not be counted again."""
        if (
            _unknown_edges(unit)
            and unit.stop
            and unit.max_documents is None
            and unit.window_rows is None
            and lines >= 0
        ):
            self._ranges[unit.file][unit.start] = (unit.stop, lines)

    def _steps(self, file: Entry, wanted: set[int]) -> list[LineCount]:
        """Ranges, in order, that lead from the last known offsets to the wanted ones."""
        known = self._before[file]
        if not (missing := wanted - known.keys()):
            return []
        last = max(missing)
        edges = sorted(edge for edge in {*known, *wanted, *self._edges[file]} if edge <= last)
        return [LineCount(file, start, stop) for start, stop in itertools.pairwise(edges) if stop not in known]

    def _is_known(self, step: LineCount) -> bool:
        return self._ranges[step.file].get(step.start, (None,))[0] == step.stop

    def number(self, units: Sequence[Unit]) -> list[Unit]:
        wanted: dict[Entry, set[int]] = defaultdict(set)
        for unit in units:
            for edge in _unknown_edges(unit):
                wanted[unit.file].add(edge)
        steps = [step for file, offsets in wanted.items() for step in self._steps(file, offsets)]
        unknown = (step for step in steps if not self._is_known(step))
        tasks = list(iter(lambda: take_until(unknown, lambda step: step.stop - step.start, COUNTED_BYTES), []))
        load = Load(remote=any(task[0].file.location.remote for task in tasks), light=len(tasks) < 64)
        results = self._runner.results(count_lines, tasks, load) if tasks else []
        counted = dict(zip(itertools.chain(*tasks), itertools.chain(*results), strict=True))
        for step in steps:
            lines = counted[step] if step in counted else self._ranges[step.file][step.start][1]
            self._before[step.file][step.stop] = self._before[step.file][step.start] + lines
        return [self._numbered(unit) if _unknown_edges(unit) else unit for unit in units]

    def _numbered(self, unit: Unit) -> Unit:
        before = self._before[unit.file]
        stop_row = None if unit.stop is None or unit.stop >= unit.file.size else before[unit.stop]
        return replace(unit, first_row=before[unit.start], stop_row=stop_row)
