"""How often a layout's shards hold each document of a source, so that a later phase can go on from there."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.mixture.grid import NOTHING, Grid
from shardmill.stages.draw import NEVER_AGAIN, Usage
from shardmill.stages.layout import Layout, Use
from shardmill.stages.parts import ROW, Part
from shardmill.stages.provision import Parts


class _Runs(NamedTuple):
    """Stretches of documents that the shards hold equally often."""

    starts: NDArray[np.int64]
    counts: NDArray[np.int64]

    def between(self, first: int, stop: int) -> "_Runs":
        """Those that reach into these documents, numbered from `first`."""
        own = slice(np.searchsorted(self.starts, first, "right") - 1, np.searchsorted(self.starts, stop))
        return _Runs(self.starts[own] - first, self.counts[own])


def _runs_of(layout: Layout) -> _Runs:
    """Each slice raises the count at its first document, and lowers it after its last."""
    places, changes = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)]
    for section in layout.sections:
        is_validation = section.slice_starts[:-1] < section.validation_shards * layout.shard_tokens
        weights = np.where(is_validation, NEVER_AGAIN, 1)
        places += [section.slices["first"], section.slices["first"] + section.slices["documents"]]
        changes += [weights, -weights]
    edges, numbers = np.unique(np.concatenate(places), return_inverse=True)
    steps = np.zeros(len(edges), np.int64)
    np.add.at(steps, numbers, np.concatenate(changes))
    kept = (steps != 0) | (edges == 0)
    return _Runs(edges[kept], np.cumsum(steps)[kept])


def _by_rows(use: Use, part: Part, runs: _Runs) -> Grid:
    rows = np.concatenate([table[1:, ROW] for _, table in part.table_in_steps()])
    if use.is_opening or use.unit.max_documents:
        return Grid.of_rows([0, *rows[runs.starts[1:]], rows[-1] + 1], [*runs.counts, 0])
    return Grid.of_rows([0, *rows[runs.starts[1:]]], runs.counts.tolist())


def _window(use: Use) -> Grid:
    first, count = use.unit.window_start, use.unit.window_rows
    return Grid.of_rows([first, first + count], [1, 0]) if count else Grid.of_rows([first], [1])


def _total(grids: list[Grid]) -> Grid:
    half = len(grids) // 2
    return _total(grids[:half]) + _total(grids[half:]) if half else grids[0]


def usage_of(parts: Parts, source: int) -> Usage:
    """Only a use whose documents are not all used alike needs its part, to tell their rows."""
    layout = parts.layout
    uses = {at: use for at, use in enumerate(layout.uses) if use.source == source and not use.unit.view.is_held_out}
    if not uses:
        return {}
    all_runs, starts = _runs_of(layout), layout.use_starts()
    runs = {at: all_runs.between(starts[at], starts[at + 1]) for at in uses}
    documents = {unit.place: tally.documents for unit, tally in layout.accounts[source].units}
    uneven = {
        at
        for at, use in uses.items()
        if len(runs[at].counts) > 1
        or use.unit.max_documents
        or (use.is_opening and use.documents != documents.get(use.unit.place))
    }
    parts.provide(uneven)
    grids = defaultdict(list)
    for at, use in uses.items():
        own = runs[at]
        grid = _by_rows(use, parts.known[at], own) if at in uneven else Grid.of_rows([0], own.counts.tolist())
        file, first, stop = use.unit.row_range
        grids[file].append((use.grid * _window(use) * grid).placed(first, stop))
    return {file: grid for file, own in grids.items() if (grid := _total(own)) != NOTHING}
